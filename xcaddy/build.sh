#!/usr/bin/env bash
# Builds Caddy with this checkout's plugin, using the real xcaddy.
#
#	xcaddy/build.sh [output] [more xcaddy flags...]
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
output=${1:-$PWD/caddy}
module=$(go -C "$checkout" list -m)
caddy=$(go -C "$checkout" list -m -f '{{.Version}}' github.com/caddyserver/caddy/v2)

# xcaddy looks the module up unless it is given a version; the path overrides it.
go run github.com/caddyserver/xcaddy/cmd/xcaddy@v0.4.5 build "$caddy" \
	--with "$module@v0.0.0=$checkout" --output "$output" "${@:2}"
