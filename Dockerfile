# For the CPU:  docker build -t camshaft .
# For CUDA:     docker build -t camshaft:cuda --build-arg DEVICE=cuda .
# BASE is any image of Debian 12 or Ubuntu 24.04, or later. docs/operations.md says how to run it.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
ARG DEVICE=cpu
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu

# Triton builds its launcher with a C compiler. torch's wheels bring CUDA's own libraries.
RUN case "$DEVICE" in cpu) more= ;; cuda) more="gcc libc6-dev python3-dev" ;; \
        *) echo "DEVICE is cpu or cuda." >&2; exit 1 ;; esac \
    && apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv tini $more \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/camshaft \
    && useradd --uid 10001 --create-home camshaft \
    && install --directory --owner camshaft --mode 0700 /models /state
ENV PATH=/opt/camshaft/bin:$PATH

COPY . /source
RUN if [ "$DEVICE" = cpu ]; then \
        pip install --no-cache-dir --no-deps --constraint /source/constraints.txt \
            --index-url "$TORCH_CPU_INDEX" torch; \
    fi \
    && pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && rm -rf /source

# /models has downloads and the list of pulled models. /state has batches, responses and caches.
ENV HF_HOME=/models/huggingface CAMSHAFT_MODELS_DIR=/models/pulled \
    XDG_STATE_HOME=/state XDG_CACHE_HOME=/state/cache TRITON_CACHE_DIR=/state/cache/triton
USER 10001
WORKDIR /home/camshaft
VOLUME ["/models", "/state"]
EXPOSE 8000
# tini reaps the workers of a killed engine core.
ENTRYPOINT ["tini", "--", "camshaft"]
CMD ["serve", "--host", "0.0.0.0"]
