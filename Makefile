# uv fetches Python 3.12 itself unless one is installed; pyenv's is hidden behind a shim, so name it.
PYTHON ?= $(or $(lastword $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.12.*/bin/python)),3.12)
UV := .uv/bin/uv
BIN := .venv/bin

# Cached bytecode makes every worker start three times faster.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: env gpu-env demo demo-agent demo-code demo-vision test test-quick test-gpu test-hosts test-integrations sweep gpu-report lint docs pins

env: .venv/.installed

$(UV):
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv==0.13.15

.venv/.installed: requirements.txt pyproject.toml | $(UV)
	test -x $(BIN)/python || $(UV) venv --python $(PYTHON) .venv
	$(UV) pip install --quiet --python $(BIN)/python --requirement requirements.txt --editable .
	touch $@

demo: env
	$(BIN)/rlhf train --config-name demo $(ARGS)

demo-agent: env
	$(BIN)/rlhf train --config-name demo_agent $(ARGS)

demo-code: env
	$(BIN)/rlhf train --config-name demo_code $(ARGS)

demo-vision: env
	$(BIN)/rlhf train --config-name demo_vision $(ARGS)

# Threads that spin while they wait would starve the tests' many processes.
test: env
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-quick: env
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow and not gpu' $(ARGS)

# fla-core breaks transformers' Qwen3.5 on a CPU, so only a machine with a GPU gets it.
gpu-env: env
	! nvidia-smi >/dev/null 2>&1 || $(UV) pip install --quiet --python $(BIN)/python --constraint requirements.txt --editable '.[fla]'

test-gpu: gpu-env
	$(BIN)/pytest -m gpu $(ARGS)

test-hosts: env
	$(BIN)/python -m tests.hosts $(ARGS)

# Each package gets a virtual environment of its own. verifiers needs a uv in its one.
INTEGRATIONS := openenv==0.10.0 verifiers==0.4.0 reasoning-gym==0.1.25 mini-swe-agent==2.4.6

test-integrations: env
	for pin in $(INTEGRATIONS); do venv=.integrations/$${pin%==*}; \
		$(UV) venv --quiet --allow-existing --python $(BIN)/python $$venv && \
		$(UV) pip install --quiet --compile-bytecode --python $$venv/bin/python $$pin || exit; done
	$(UV) pip install --quiet --python .integrations/verifiers/bin/python uv==0.13.15
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest tests/integrations $(ARGS)

sweep: env
	$(BIN)/python -m tests.sweep $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest -n 2 --dist loadfile -m sweep)

gpu-report: gpu-env
	$(BIN)/python -m benchmarks.gpu_report $(ARGS)

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: env
	$(BIN)/python -m rlhf.config.page docs/settings.md

pins: | $(UV)
	$(UV) pip compile --quiet --python $(PYTHON) --no-header --no-annotate --group dev pyproject.toml -o requirements.txt
