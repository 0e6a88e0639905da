# Add with a second -f, on a machine that has NVIDIA's container toolkit.
services:
  trainer:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
