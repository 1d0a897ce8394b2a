# Berth's image, for the controller and the agent: `docker build -t berth:0.1.0 .`
# `deploy/build-image` makes the same from a binary that is built already, and needs no registry.

FROM scratch AS base
ENV PATH=/usr/local/bin:/usr/bin:/bin
USER 65532:65532
EXPOSE 7070 9470
ENTRYPOINT ["ctl"]

# Its context is a directory that deploy/image-files has filled.
FROM base AS prebuilt
COPY . /

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends busybox
COPY . /source
WORKDIR /source
RUN cargo build --release --locked --package berth && deploy/image-files target/release/ctl /image

FROM base
COPY --from=build /image /
