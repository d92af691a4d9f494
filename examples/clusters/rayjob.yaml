# A KubeRay job on two nodes of eight GPUs.
#     kubectl create secret generic hub --from-literal=token="$HF_TOKEN"    # the model is gated
#     kubectl apply -f examples/clusters/rayjob.yaml
#
# The image needs this project installed, with its checkout in /app; gcc and Python's headers, for Triton; and
# wget, which the health probes of older KubeRay releases call. The nodes need NVIDIA's driver 580 or later.
#
# Make a ReadWriteMany volume claim called `runs`. Or do without one: set run.dir=s3://BUCKET/gsm8k, install
# s3fs in the image, give the pods its AWS_* variables, and remove the volume and HF_HOME.
#
# Each retry has a new cluster, and resumes from the last checkpoint. After the last retry the RayJob is final,
# and applying the file again changes nothing. To resume then, run `kubectl delete rayjob gsm8k` first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gsm8k
spec:
  entrypoint: >-
    rlhf train --config-dir /app/examples --config-name gsm8k_8gpu
    run.dir=/runs/gsm8k cluster.workers=16 cluster.device=cuda cluster.wait_s=900
  backoffLimit: 3  # KubeRay 1.2 or later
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
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hub, key: token}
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
