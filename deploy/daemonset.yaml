# One agent on each node. It needs a namespace that admits hostPID, hostPath and added capabilities, and this secret:
#
#   kubectl create secret generic profiler --from-literal=token="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: profiler
  labels:
    app.kubernetes.io/name: profiler
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: profiler
  template:
    metadata:
      labels:
        app.kubernetes.io/name: profiler
    spec:
      # To read the binaries of other containers, and the runtime's state files through PID 1.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: profiler
          # Built from deploy/Dockerfile. Put your registry in front.
          image: profiler:0.1.0
          args:
            - serve
            - --listen=:9742
            - --token-file=/secrets/token
            - --latency=runq
            - --label=instance=$(NODE_NAME)
            - --label=host.name=$(NODE_NAME)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: http
              containerPort: 9742
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            failureThreshold: 24
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 4
          resources:
            requests: { cpu: 20m, memory: 128Mi }
            limits: { memory: 1Gi }
          securityContext:
            # Kubernetes grants no ambient capabilities, so any other user would lose these at exec.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, SYSLOG, CHECKPOINT_RESTORE]
            # Until late 2025, CRI-O's default refused perf_event_open without SYS_ADMIN.
            seccompProfile:
              type: Unconfined
            # Where SELinux is enforced, container_t may neither load eBPF nor read other containers' files.
            seLinuxOptions:
              type: spc_t
            # The default profile forbids looking at processes outside it.
            appArmorProfile:
              type: Unconfined
          volumeMounts:
            - { name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true }
            - { name: secrets, mountPath: /secrets, readOnly: true }
      volumes:
        - name: cgroups
          hostPath: { path: /sys/fs/cgroup, type: Directory }
        - name: secrets
          secret: { secretName: profiler }
