package descriptors

import (
	"net"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

const (
	// overflowTime is how long an overflow connection may stay. That is enough for a health
	// check, without which a full proxy would be taken for a dead one, and restarted.
	overflowTime = 3 * time.Second
	// overflowShare is the part of the reserve that such connections may hold: one in so many.
	overflowShare = 4
)

// overflow is the connections that hold a descriptor of the reserve, oldest first.
var overflow struct {
	sync.Mutex
	conns []net.Conn
	// size is the length of conns, for callers that must not queue for the lock when it is zero.
	size atomic.Int32
	// total counts those that there have been.
	total atomic.Int64
}

// Admit must be told of a client's connection before its listener accepts the next. It reports
// whether that is an overflow connection. Such a one is closed after overflowTime, or when newer
// ones need its place, or by Dismiss. Admit may be told of a connection more than once.
func Admit(conn net.Conn) (isOverflow bool) {
	conn = innermost(conn)
	limit := fileLimit()
	reserve := reserveOf(limit)
	if numberOf(conn) < limit-reserve {
		return false
	}
	if !reflect.ValueOf(conn).Comparable() {
		// It could not be found again in the list.
		overflow.total.Add(1)
		_ = conn.Close()
		return true
	}
	for _, displaced := range enlist(conn, reserve/overflowShare) {
		_ = displaced.Close()
	}
	return true
}

// enlist returns the connections that no longer fit.
func enlist(conn net.Conn, room int) (displaced []net.Conn) {
	overflow.Lock()
	defer overflow.Unlock()
	if slices.Contains(overflow.conns, conn) {
		return nil
	}
	overflow.total.Add(1)
	contain.After(overflowTime, func() { Dismiss(conn) })
	all := append(overflow.conns, conn)
	excess := max(0, len(all)-room)
	overflow.conns = slices.Clone(all[excess:])
	overflow.size.Store(int32(len(overflow.conns)))
	return all[:excess]
}

// Dismiss closes conn if it is an overflow connection.
func Dismiss(conn net.Conn) {
	if overflow.size.Load() == 0 {
		return
	}
	conn = innermost(conn)
	if unlist(conn) {
		_ = conn.Close()
	}
}

func unlist(conn net.Conn) (found bool) {
	overflow.Lock()
	defer overflow.Unlock()
	i := slices.Index(overflow.conns, conn)
	if i < 0 {
		return false
	}
	overflow.conns = slices.Delete(overflow.conns, i, i+1)
	overflow.size.Add(-1)
	return true
}

// Stats is how the process stands with its limit.
type Stats struct {
	// Limit is on open files, and Reserve is how many of those are kept from clients.
	Limit, Reserve int
	// Overflowed counts the overflow connections since the start.
	Overflowed int64
}

// ReadStats returns the current state.
func ReadStats() Stats {
	limit := fileLimit()
	return Stats{Limit: limit, Reserve: reserveOf(limit), Overflowed: overflow.total.Load()}
}
