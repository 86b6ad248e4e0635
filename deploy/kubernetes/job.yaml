# A job needs the daemon's directory and nothing else: no host PID or IPC namespace, no /dev/shm.
apiVersion: batch/v1
kind: Job
metadata:
  name: clique-bench
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: ranks
          image: clique:0.1.0
          command: [clique, bench, -n, "2", --device, cpu, -e, 1M]
          securityContext:
            # The daemon tells tenants apart by uid alone, so give each its own.
            runAsUser: 10001
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # The directory and not its sockets, which each new daemon makes anew.
            - {name: sockets, mountPath: /run/clique, readOnly: true}
      volumes:
        - name: sockets
          hostPath: {path: /run/clique, type: Directory}
