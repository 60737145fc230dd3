# Two CPU nodes on one machine, with one pipeline stage each.
#   export FAILSLOW_REDIS_PASSWORD=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --build
#   docker compose -f docker/compose.yaml exec node0 failslow status
name: failslow

x-environment: &environment
  NNODES: "2"
  MASTER_ADDR: node0
  FAILSLOW_REDIS_PASSWORD: ${FAILSLOW_REDIS_PASSWORD:?set it to a long random text}

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile.cpu
  command: [failslow-run, --config, /opt/failslow/configs/cpu.yaml]
  volumes:
    - data:/data
  shm_size: 1gb
  stop_grace_period: 150s  # More than --grace.
  restart: on-failure:3

services:
  node0:
    <<: *node
    hostname: node0
    environment:
      <<: *environment
      NODE_RANK: "0"
  node1:
    <<: *node
    hostname: node1
    environment:
      <<: *environment
      NODE_RANK: "1"

volumes:
  data:
