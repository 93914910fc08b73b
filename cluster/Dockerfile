# Build from the repository's root:
#   docker build -f cluster/Dockerfile -t REGISTRY/raypool:0.2.0 .
# vLLM's own image has the CUDA libraries and the compilers that vLLM needs at run time.
FROM vllm/vllm-openai:v0.36.0

# Ray's launcher and autoscaler use ssh, rsync and the clouds' clients; KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/raypool
COPY constraints.txt ./
# Install the tested versions of Python and of each library. Ray refuses a client that runs another
# version of Python.
ENV VIRTUAL_ENV=/opt/venv
RUN python3 -m pip install --no-cache-dir -c constraints.txt uv \
    && python3 -m uv venv --python 3.11 --seed $VIRTUAL_ENV
COPY pyproject.toml README.md LICENSE ./
COPY raypool raypool
RUN python3 -m uv pip install --python $VIRTUAL_ENV --no-cache --compile-bytecode \
        -c constraints.txt '.[launcher]' \
    && rm -r raypool
ENV PATH=$VIRTUAL_ENV/bin:$PATH
# Download FlashInfer's precompiled kernels, or each new container would compile them at start-up.
RUN vllm download-kernels
COPY configs configs

ENTRYPOINT []
CMD ["raypool", "--help"]
