"""Any form may be async. Up to reward.concurrency calls then wait at once.

reward.fn=examples/rewards/async_style.py:compiles
"""

import asyncio
import sys


async def compiles(solution_str):
    """1 if the response is valid Python. Another process parses it, and nothing runs it."""
    parser = await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-c", "import ast, sys; ast.parse(sys.stdin.buffer.read())"),
        stdin=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    await parser.communicate(solution_str.encode())
    return float(parser.returncode == 0)
