# Five independent masters on 127.0.0.1:7001 to 7005:
#
#     docker compose -f docker/compose.yaml up -d
#
# REDIS_IMAGE picks another image, and REDIS_PORT_1 to REDIS_PORT_5 other ports.
# They keep nothing on disk: the clients repair a node that comes back empty.

x-node: &node
  image: ${REDIS_IMAGE:-redis:8}
  command: [redis-server, --save, "", --appendonly, "no", --maxmemory-policy, noeviction, --protected-mode, "no"]
  healthcheck:
    test: [CMD, redis-cli, -e, ping]
    interval: 1s
    timeout: 2s
    retries: 10

services:
  redis1:
    <<: *node
    ports: ["127.0.0.1:${REDIS_PORT_1:-7001}:6379"]
  redis2:
    <<: *node
    ports: ["127.0.0.1:${REDIS_PORT_2:-7002}:6379"]
  redis3:
    <<: *node
    ports: ["127.0.0.1:${REDIS_PORT_3:-7003}:6379"]
  redis4:
    <<: *node
    ports: ["127.0.0.1:${REDIS_PORT_4:-7004}:6379"]
  redis5:
    <<: *node
    ports: ["127.0.0.1:${REDIS_PORT_5:-7005}:6379"]
