# From the repository's root:  docker build -f deploy/Dockerfile -t toolbus .
# BASE needs Python 3.14 as python3, with its venv module.
ARG BASE=docker.io/library/python:3.14-slim

FROM ${BASE} AS build
# Extras of the package, such as grpc or mcp, separated by commas.
ARG EXTRAS=
COPY . /source
RUN python3 -m venv /opt/toolbus \
 && /opt/toolbus/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
COPY --from=build /opt/toolbus /opt/toolbus
# A volume that is mounted at /data starts out as the user's.
RUN mkdir /app /data && chown 65532:65532 /data
ENV PATH=/opt/toolbus/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    TOOLBUS_HTTP_HOST=0.0.0.0 \
    TOOLBUS_HTTP_PORT=9464
# `toolbus run` looks for the toolbox here. An image built on this one copies its tools in.
WORKDIR /app
USER 65532:65532
EXPOSE 9464
ENTRYPOINT ["toolbus"]
CMD ["--help"]
