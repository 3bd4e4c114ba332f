# cluster/drkernel-14b-32gpus as a job on Kubernetes, for the KubeRay operator 1.6 or newer. It has never been applied.
#   kubectl apply -f kuberay.yaml
# It needs a ReadWriteMany claim named `runs`, and an image that has KernelGym with its vllm extra, and ray[default].
# - Run `kernelgym doctor` in a worker first: containers often forbid a part of the sandbox.
# - Add your cluster's RDMA resource to the workers, or the ranks talk over TCP.
# - KubeRay runs `ray start`, which contacts cloud metadata addresses. A NetworkPolicy can stop that.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kernelgym
spec:
  entrypoint: kernelgym train cluster/drkernel-14b-32gpus run.dir=/runs/drkernel-14b --resume
  backoffLimit: 3  # if the head is lost, a new cluster goes on from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # it runs the driver alone
        num-gpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          securityContext: &owner {fsGroup: 1000}
          containers:
            - name: head
              image: &image YOUR-IMAGE
              env: &environment
                - {name: RAY_worker_niceness, value: "0"}  # at Ray's default, any busy process would disturb a timing
                - {name: HF_HOME, value: /runs/huggingface}
              resources:
                limits: {cpu: 8, memory: 64Gi}
              volumeMounts: &mounts
                - {name: runs, mountPath: /runs}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes: &volumes
            - {name: runs, persistentVolumeClaim: {claimName: runs}}
            - {name: shared-memory, emptyDir: {medium: Memory}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *owner
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *environment
                resources:
                  limits: {cpu: 64, memory: 800Gi, nvidia.com/gpu: 8}
                volumeMounts: *mounts
            volumes: *volumes
