package upstream

import (
	"context"
	"math/rand/v2"
	"net"
)

// Resolver returns one that asks the DNS servers at addresses, or the system's if there are none.
func Resolver(addresses []string) *net.Resolver {
	if len(addresses) == 0 {
		return net.DefaultResolver
	}
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, addresses[rand.N(len(addresses))])
	}}
}
