package rig

import (
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

const (
	portCount = 8000
	// usualEphemeralStart is Linux's default, and below that of other systems.
	usualEphemeralStart = 32768
)

// portLimit is the lowest port that the kernel may give to an outgoing
// connection. Below it, a port stays free while its server is down.
var portLimit = sync.OnceValue(func() int {
	text, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range")
	if err != nil {
		return usualEphemeralStart
	}
	first, _, _ := strings.Cut(string(text), "\t")
	start, err := strconv.Atoi(first)
	if err != nil || start < 1024+portCount {
		return usualEphemeralStart
	}
	return min(start, usualEphemeralStart)
})

// Addr returns a free 127.0.0.1:port. Until tb's cleanup, no other caller in
// any of this user's processes is given the same one.
func Addr(tb TB) string {
	tb.Helper()
	start := rand.IntN(portCount)
	for i := range portCount {
		number := portLimit() - 1 - (start+i)%portCount
		port := strconv.Itoa(number)
		lock, err := lockFile(filepath.Join(cacheDir(), "ports", port), syscall.LOCK_EX|syscall.LOCK_NB)
		if errors.Is(err, syscall.EWOULDBLOCK) {
			continue
		}
		if err != nil {
			tb.Fatalf("reserving port %s: %v", port, err)
		}
		release := func() { _ = lock.Close() }
		if !bindable(number) {
			release()
			continue
		}
		tb.Cleanup(release)
		return net.JoinHostPort("127.0.0.1", port)
	}
	tb.Fatalf("all %d ports below %d are taken", portCount, portLimit())
	return ""
}

// bindable does not listen. A child that is being started meanwhile has a copy of
// the socket for a moment, and a listener's would keep the port taken.
func bindable(port int) bool {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return false
	}
	defer func() { _ = syscall.Close(fd) }()
	syscall.CloseOnExec(fd)
	return syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) == nil &&
		syscall.Bind(fd, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}) == nil
}

// Port returns the port of a host:port.
func Port(addr string) string { return addr[strings.LastIndex(addr, ":")+1:] }
