# A Ray cluster for cluster/drkernel-14b-32gpus, on Kubernetes with the KubeRay operator. It has never been applied.
# It needs an image that has KernelGym with its vllm extra, a ReadWriteMany claim named `runs`, and a token:
#   kubectl create secret generic ray-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f kuberay.yaml
#   kubectl exec -it service/kernelgym-head-svc -- \
#       kernelgym train cluster/drkernel-14b-32gpus run.dir=/runs/drkernel-14b --resume
# KubeRay runs `ray start`, which asks the cloud's metadata address who the provider is. A NetworkPolicy can stop that.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kernelgym
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # it runs the driver alone
      num-gpus: "0"
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: head
            image: &image YOUR-IMAGE
            env: &environment
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: ray-token, key: token}}}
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
          containers:
            - name: worker
              image: *image
              env: *environment
              resources:
                limits: {cpu: 96, memory: 1000Gi, nvidia.com/gpu: 8}
              volumeMounts: *mounts
          volumes: *volumes
