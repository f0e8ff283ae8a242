package grpcproxy

import (
	"errors"
	"fmt"
	"net"
	"runtime"
	"syscall"
)

// ClaimAddresses fails if another process has an address that the flags name. It is for flags
// that have been translated. The claims last until release, or the end of the process.
//
// Caddy listens with SO_REUSEPORT, so a second proxy would start too, and get a share of the
// first one's clients.
func (f *Flags) ClaimAddresses() (release func(), _ error) {
	var claims []net.Listener
	release = func() {
		for _, claim := range claims {
			_ = claim.Close()
		}
	}
	clients, _ := parseListener("--listen-addr", f.listen, f.servesTLS())
	metrics, _ := f.metricsListener()
	for _, l := range []listener{clients, metrics} {
		if l.port == "" {
			continue
		}
		address := net.JoinHostPort(l.host, l.port)
		claim, err := claimAddress(address)
		if errors.Is(err, syscall.EADDRINUSE) {
			release()
			return nil, fmt.Errorf("%s %s: %w; stop the process that has it, or choose another", l.flag, address, syscall.EADDRINUSE)
		}
		// Any other failure is Caddy's to report. It may have a right to the port that it has yet to use.
		if claim != nil {
			claims = append(claims, claim)
		}
	}
	return release, nil
}

// claimAddress listens for a moment without SO_REUSEPORT, which finds whoever listens already.
// A proxy that is starting at the same time does not listen yet. So on Linux it also returns an
// abstract socket of the address's name, which only one process in a network namespace can have.
func claimAddress(address string) (net.Listener, error) {
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, err
	}
	if resolved.IP.IsUnspecified() {
		resolved.IP = nil // Go listens on every interface for each way to write that.
	}
	var claim net.Listener
	if runtime.GOOS == "linux" {
		claim, err = net.Listen("unix", "@caddy-etcd/"+resolved.String())
		if errors.Is(err, syscall.EADDRINUSE) {
			return nil, err
		}
	}
	probe, err := net.ListenTCP("tcp", resolved)
	if err != nil {
		if claim != nil {
			_ = claim.Close()
		}
		return nil, err
	}
	_ = probe.Close()
	return claim, nil
}
