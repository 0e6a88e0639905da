# From the top of the repository:
#   docker build -f docker/Dockerfile -t ddb .                          for CUDA, and any CPU
#   docker build -f docker/Dockerfile -t ddb --build-arg TORCH=cpu .    for CPUs, and smaller
FROM python:3.14-slim-trixie

# DVC needs git, and torch.compile a compiler. torch's wheels bring CUDA's libraries along.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git g++ tini \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH=cuda
COPY constraints.txt docker/install-torch.sh /opt/ddb/
RUN python -m venv /opt/venv && sh /opt/ddb/install-torch.sh /opt/venv "$TORCH"
COPY . /opt/ddb/
RUN /opt/venv/bin/pip install --no-cache-dir --constraint /opt/ddb/constraints.txt '/opt/ddb[postgres]'

# Open to any user id, so that the container can run as the owner of a mounted project.
RUN useradd --uid 1000 --create-home ddb \
    && mkdir /project /artifacts \
    && chmod 1777 /home/ddb /project /artifacts
USER ddb
WORKDIR /project
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/home/ddb \
    USER=ddb \
    DVC_SITE_CACHE_DIR=/home/ddb/.cache/dvc \
    DVC_NO_ANALYTICS=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    HF_HUB_DISABLE_TELEMETRY=1 \
    DO_NOT_TRACK=1

# `docker stop` acts as Ctrl-C, on which DVC waits while the stage writes its checkpoint.
STOPSIGNAL SIGINT
ENTRYPOINT ["tini", "-g", "--"]
CMD ["dvc", "repro"]
