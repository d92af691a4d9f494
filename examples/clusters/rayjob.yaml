# A KubeRay job on two nodes of eight GPUs. It has not been run.
#     kubectl apply -f examples/clusters/rayjob.yaml
# Build an image that has this project installed, with its checkout in /app, and make a ReadWriteMany
# volume claim called `runs`. Applying the file again after a failure resumes the run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gsm8k
spec:
  entrypoint: >-
    rlhf train --config-dir /app/examples --config-name gsm8k_8gpu
    run.dir=/runs/gsm8k cluster.workers=16 cluster.device=cuda cluster.wait_s=900
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the controller and the reward functions run here, and no worker
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_IMAGE
              env: &env
                - {name: HF_HOME, value: /runs/hub}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "600"}  # time for a save after `ray job stop`
              resources:
                limits: {cpu: 16, memory: 64Gi}
              volumeMounts: &mounts
                - {name: runs, mountPath: /runs}
          volumes: &volumes
            - name: runs
              persistentVolumeClaim: {claimName: runs}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
                volumeMounts: *mounts
            volumes: *volumes
