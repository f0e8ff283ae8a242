// Command xcaddy is Caddy with its standard modules and caddy-etcd: the same
// program that xcaddy generates, for use from a checkout.
package main

import (
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddyetcd/caddy-etcd"
)

func main() {
	caddycmd.Main()
}
