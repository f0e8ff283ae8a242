package h2

import (
	"errors"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// A poller watches parked connections with an epoll instance. Go's own poller watches that
// instance in turn, so no thread is blocked on it.
type poller struct {
	fd   int
	file *os.File
}

// startPoller returns a poller that calls ready with the ID of each connection that has
// input, or nil if the process may have no more descriptors.
func startPoller(ready func(id uint64)) *poller {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil
	}
	// Neither call can fail on a descriptor that is open.
	_ = unix.SetNonblock(fd, true)
	p := &poller{fd: fd, file: os.NewFile(uintptr(fd), "epoll")}
	raw, _ := p.file.SyscallConn()
	contain.Go(func() {
		events := make([]unix.EpollEvent, 128)
		_ = raw.Read(func(uintptr) (done bool) {
			for {
				n, err := unix.EpollWait(fd, events, 0)
				if errors.Is(err, unix.EINTR) {
					continue
				}
				for _, e := range events[:max(n, 0)] {
					ready(uint64(uint32(e.Pad))<<32 | uint64(uint32(e.Fd)))
				}
				if n < len(events) {
					return false
				}
			}
		})
	})
	return p
}

// stop does not wait, as its caller holds a lock that ready takes.
func (p *poller) stop() {
	if p != nil {
		contain.Go(func() { _ = p.file.Close() })
	}
}

// watch asks for one call of ready, and reports whether that will come. again says that the
// connection has been watched before.
func (p *poller) watch(nc net.Conn, id uint64, again bool) (ok bool) {
	raw := socketOf(nc)
	if p == nil || raw == nil {
		return false
	}
	op := unix.EPOLL_CTL_ADD
	if again {
		op = unix.EPOLL_CTL_MOD
	}
	_ = raw.Control(func(fd uintptr) {
		event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLRDHUP | unix.EPOLLONESHOT, Fd: int32(id), Pad: int32(id >> 32)}
		ok = unix.EpollCtl(p.fd, op, int(fd), &event) == nil
	})
	return ok
}

// awaitInput returns when a read of nc would not wait, or at once if that cannot be known.
func awaitInput(nc net.Conn) {
	if raw := socketOf(nc); raw != nil {
		_ = raw.Read(func(fd uintptr) (done bool) {
			_, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
			return !errors.Is(err, unix.EAGAIN)
		})
	}
}

// socketOf returns nil for a wrapped connection, whose input need not be its socket's.
func socketOf(nc net.Conn) (raw syscall.RawConn) {
	switch nc := nc.(type) {
	case *net.TCPConn:
		raw, _ = nc.SyscallConn()
	case *net.UnixConn:
		raw, _ = nc.SyscallConn()
	}
	return raw
}
