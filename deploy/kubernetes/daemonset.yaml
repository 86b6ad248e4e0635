# One cliqued on every node. Its namespace must admit hostPath volumes.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cliqued
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: cliqued}
  updateStrategy:
    # No surge: a second daemon in the same directory would exit.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cliqued}
    spec:
      automountServiceAccountToken: false
      # A Service named "clique" would otherwise add CLIQUE_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # kubelet makes the directory for root.
        - name: own-directory
          image: clique:0.1.0
          command: [chown, "7420:7420", /run/clique]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: sockets, mountPath: /run/clique}
      containers:
        - name: cliqued
          image: clique:0.1.0
          command: [cliqued]
          env:
            - {name: CLIQUE_DIR, value: /run/clique}
            - {name: CLIQUE_HEALTH_ADDRESS, value: "[::]:7420"}
          ports:
            - {name: health, containerPort: 7420}
          readinessProbe:
            grpc: {port: 7420}
            periodSeconds: 5
          livenessProbe:
            grpc: {port: 7420}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsUser: 7420
            runAsGroup: 7420
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/clique}
            - {name: control-blocks, mountPath: /dev/shm}
      volumes:
        - name: sockets
          hostPath: {path: /run/clique, type: DirectoryOrCreate}
        - name: control-blocks
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
