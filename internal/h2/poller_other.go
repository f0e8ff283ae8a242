//go:build !linux

package h2

import "net"

// Without epoll there is no poller, and each parked connection keeps a goroutine.
type poller struct{}

func startPoller(func(id uint64)) *poller { return nil }

func (*poller) stop() {}

func (*poller) watch(net.Conn, uint64, bool) bool { return false }

func awaitInput(net.Conn) {}
