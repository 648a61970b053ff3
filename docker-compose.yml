# KERNELPOST_API_KEYS=me:$(openssl rand -hex 24) docker compose up --build
# Add `--profile gpu` on a host with the NVIDIA Container Toolkit.
name: kernelpost

x-kernelpost: &kernelpost
  build: {context: ., target: cpu}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *kernelpost
  environment:
    KERNELPOST_REDIS: redis://redis:6379
  networks: [queue]
  # Time to finish a job under the default timeout.
  stop_grace_period: 70s
  healthcheck:
    test: [CMD, python, -c, "import os, redis; redis.from_url(os.environ['KERNELPOST_REDIS']).ping()"]
    interval: 30s
    timeout: 10s

services:
  redis:
    image: redis:7-alpine
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --save, "", --maxmemory-policy, noeviction]
    restart: unless-stopped
    networks: [queue]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      start_period: 60s

  api:
    <<: *kernelpost
    command: [serve, --host, 0.0.0.0, --workers, "0"]
    environment:
      KERNELPOST_REDIS: redis://redis:6379
      KERNELPOST_API_KEYS: ${KERNELPOST_API_KEYS:?set it to name:secret, or several with commas between}
    networks: [queue, public]
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s
      timeout: 5s
      start_period: 20s

  cpu-worker:
    <<: *worker
    command: [worker, --target, opencl]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      target: cuda
      args: {CUDA_VERSION: "${KERNELPOST_CUDA_VERSION:-13.0}"}
    command: [worker, --target, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

networks:
  queue: {internal: true}
  public: {}

volumes:
  redis: {}
