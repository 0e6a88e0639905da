# The trainer, and an MLflow server on PostgreSQL. See docs/teams.md.
name: ddb

x-image: &image
  image: ddb:${TORCH:-cuda}
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      TORCH: ${TORCH:-cuda}

services:
  postgres:
    image: postgres:15.13-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose one, and put it in docker/.env}
    volumes: [database:/var/lib/postgresql/data]
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, mlflow]
      interval: 3s
      retries: 20

  mlflow:
    <<: *image
    restart: unless-stopped
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --workers=2
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
      - --artifacts-destination=/artifacts
      - --allowed-hosts=mlflow:5000,127.0.0.1:*,localhost:*
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose one, and put it in docker/.env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    # MLflow has no login, so only this machine may reach it.
    ports: ["127.0.0.1:${MLFLOW_PORT:-5000}:5000"]
    volumes: [artifacts:/artifacts]
    networks: [default, database]
    depends_on:
      postgres: {condition: service_healthy}

  trainer:
    <<: *image
    profiles: [train]
    user: ${HOST_USER:-1000:1000}
    environment:
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_EXPERIMENT_NAME: ${EXPERIMENT:?name the project's runs and model, in docker/.env}
      GIT_AUTHOR_NAME:
      GIT_AUTHOR_EMAIL:
      GIT_COMMITTER_NAME:
      GIT_COMMITTER_EMAIL:
    volumes:
      - type: bind
        source: ${PROJECT:?set it to the project's directory, in docker/.env}
        target: /project
        bind: {create_host_path: false}
      # At the same path as outside, since params.yaml names datasets by absolute paths.
      - type: bind
        source: ${DATA:?set it to the directory that holds the datasets, in docker/.env}
        target: ${DATA:-/data}
        read_only: true
        bind: {create_host_path: false}
      - home:/home/ddb
    shm_size: 2gb
    stop_grace_period: 2m
    depends_on: [mlflow]

networks:
  database:
    internal: true

volumes:
  artifacts:
  database:
  home:
