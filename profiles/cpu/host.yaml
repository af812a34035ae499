# Any host with systemd and Podman. No GPU is needed.
port: 8000
default: smol-2k
