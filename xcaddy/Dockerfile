# Caddy with this checkout's plugin. From the top of the checkout:
#
#	docker build -f xcaddy/Dockerfile -t caddy-etcd .
#
# docs/deploy/README.md says how to run it.

FROM --platform=$BUILDPLATFORM golang:1.26 AS build
ARG TARGETOS
ARG TARGETARCH
WORKDIR /src
COPY . .
# Without cgo the program is static, and needs nothing else in the image.
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
	CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -o /image/usr/bin/caddy ./xcaddy
# The last stage has no shell, so its directories are made here. A new volume takes the owner of /data.
RUN install -d -o 65532 -g 65532 -m 0700 /image/data \
	&& install -d -m 1777 /image/tmp \
	&& install -D -m 0644 xcaddy/image.Caddyfile /image/etc/caddy/Caddyfile \
	&& install -D -m 0644 /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ca-certificates.crt

FROM scratch
COPY --from=build /image /
USER 65532:65532

ENV PATH=/usr/bin
ENV HOME=/data
ENV XDG_DATA_HOME=/data
ENV XDG_CONFIG_HOME=/data
# The admin API has no login. On a socket, it is out of reach of all that share the container's network.
ENV CADDY_ADMIN=unix//tmp/admin.sock

# The mirror, a hosted member's data, and Caddy's certificates.
VOLUME /data
# etcd's API, and the metrics.
EXPOSE 2379 2381

# Healthy means ready. The start period allows for seeding a large mirror.
HEALTHCHECK --interval=15s --timeout=10s --start-period=5m \
	CMD ["caddy", "etcd", "status", "--check"]

ENTRYPOINT ["caddy"]
CMD ["run", "--config", "/etc/caddy/Caddyfile"]
