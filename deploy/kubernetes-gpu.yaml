# Gives each replica a GPU. The image must be built with CUDA.
#   kubectl patch deployment tensord --patch-file deploy/kubernetes-gpu.yaml
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # an extra replica would wait for a spare GPU
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tensord
          env:
            - {name: TENSORD_DEVICE, value: cuda}
          resources:
            limits: {nvidia.com/gpu: 1}
