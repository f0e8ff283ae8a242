package rig

import "strings"

// A GRPCProxy is "etcd grpc-proxy".
type GRPCProxy struct {
	*Process
	// Addr is host:port.
	Addr string
}

// StartGRPCProxy starts etcd's own proxy and waits until it serves.
func StartGRPCProxy(tb TB, endpoints []string, flags ...string) *GRPCProxy {
	tb.Helper()
	addr := Addr(tb)
	argv := []string{
		Binary(tb, "etcd"), "grpc-proxy", "start",
		"--listen-addr=" + addr,
		"--advertise-client-url=" + addr,
		"--endpoints=" + strings.Join(endpoints, ","),
		"--data-dir=" + tb.TempDir(),
	}
	g := &GRPCProxy{Process: Start(tb, "grpc-proxy", nil, append(argv, flags...)...), Addr: addr}
	g.WaitReady()
	return g
}

// WaitReady waits until the proxy can read from etcd.
func (g *GRPCProxy) WaitReady() {
	g.tb.Helper()
	g.await("to be healthy", func() bool { return site{addr: g.Addr}.answers("/health") })
}
