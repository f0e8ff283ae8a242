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
	"os"
	"sync"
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

// maxSpares is how many descriptors are held open only to be given up.
const maxSpares = 16

var spares struct {
	sync.Mutex
	files []*os.File
}

// Open calls open, which needs a descriptor for etcd or the mirror. If the process has none left,
// it gives up a spare first. Should a client be quicker to take that, it calls open again.
func Open[T any](open func() (T, error)) (T, error) {
	defer KeepSpares()
	if exhausted() {
		giveUpSpare()
	}
	for {
		opened, err := open()
		if err == nil || !exhausted() || !giveUpSpare() {
			return opened, err
		}
	}
}

func exhausted() bool { return lowestFree() >= fileLimit() }

// KeepSpares opens the spares that are missing, as far as the limit allows.
func KeepSpares() {
	spares.Lock()
	defer spares.Unlock()
	for len(spares.files) < maxSpares {
		file, err := os.Open(os.DevNull)
		if err != nil {
			return
		}
		spares.files = append(spares.files, file)
	}
}

func giveUpSpare() (hadOne bool) {
	spares.Lock()
	defer spares.Unlock()
	last := len(spares.files) - 1
	if last < 0 {
		return false
	}
	_ = spares.files[last].Close()
	spares.files = spares.files[:last]
	return true
}
