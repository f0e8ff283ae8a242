// Command benchcaddy is the Caddy of a profiled benchmark. It differs from xcaddy
// only in keeping a mutex profile, which a Go program must turn on from within.
package main

import (
	"runtime"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddyetcd/caddy-etcd"
)

func main() {
	// One wait in five is sampled, and the profile is scaled to stand for all.
	runtime.SetMutexProfileFraction(5)
	caddycmd.Main()
}
