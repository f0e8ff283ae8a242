// Package descriptors keeps clients from using up the process's open files, without which the
// proxy could neither dial etcd nor seed its mirror.
//
// The system always hands out the lowest descriptor that is free. So nothing has to be counted:
// the highest numbers below the limit are the reserve, and a client's connection that is given
// one of them is an overflow connection, which may not stay. See overflow.go.
//
// That needs a hook on the listener. Caddy's admin API and other apps offer none, and a request
// may itself open files and connections. Against those, a few descriptors are held open, and
// given up when one is needed. See spares.go.
package descriptors

import (
	"net"
	"syscall"
)

// maxReserve is enough for the connections to etcd, the mirror's files and a hosted member.
const maxReserve = 512

// reserveOf returns how many descriptors are kept from clients under a limit.
func reserveOf(limit int) int { return min(limit/4, maxReserve) }

// innermost returns what is under the wrappers of a connection, as far as they show it.
func innermost(conn net.Conn) net.Conn {
	for {
		switch wrapper := conn.(type) {
		case interface{ NetConn() net.Conn }: // TLS
			conn = wrapper.NetConn()
		case interface{ Raw() net.Conn }: // The PROXY protocol
			conn = wrapper.Raw()
		default:
			return conn
		}
	}
}

// numberOf returns the descriptor of a connection that has just been accepted. If a wrapper hides
// that, it returns the lowest that is free, which is next to it when the process is short of them.
func numberOf(conn net.Conn) (number int) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return lowestFree()
	}
	// A connection that has closed already holds none.
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { number = int(fd) })
	}
	return number
}
