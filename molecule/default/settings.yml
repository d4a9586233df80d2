all:
  vars:
    test_host_kind: server
gpu_runners:
  vars:
    container_runtime_users: [admin, research]
    container_runtime_registry_mirrors: ["http://127.0.0.1:5000"]
    container_runtime_registry_logins: [{registry: "127.0.0.1:5000", username: ci, password: "tiger '$lily\""}]
