package h2

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// Request bytes that no handler has read share one budget in the process. A window cannot be
// taken back, so while the budget is full, the connections that hold much of it are not read.
// That alone would leave it full for as long as their peers liked. So a sweep also resets the
// streams whose handlers have long read nothing, on the connections that hold the most. No
// connection is closed, and one that holds little notices neither.

const (
	// maxUnread is the budget. Past it, a connection is read only while it holds no more than
	// one stream's window, and past unreadHeadroom more, only up to unreadAllowance.
	maxUnread       = 256 << 20
	unreadHeadroom  = 32 << 20
	unreadAllowance = 16 << 10
	// sweepTarget is where the sweeps that a full budget has started end.
	sweepTarget = 16 << 20

	// budgetRecheck is how often a reader that has paused looks at the budget.
	budgetRecheck = 100 * time.Millisecond
	sweepInterval = 500 * time.Millisecond
)

var errUnread = errors.New("the request was left unread while too many request bytes were waiting")

// holders are the connections that hold more than unreadAllowance. Their lock may be taken
// under a connection's.
var holders = struct {
	sync.Mutex
	conns map[*conn]struct{}
	// sweeping is whether a sweep is due.
	sweeping atomic.Bool
}{conns: map[*conn]struct{}{}}

// addUnread needs the lock.
func (c *conn) addUnread(size int) {
	wasHolder := c.unread > unreadAllowance
	c.unread += size
	if isHolder := c.unread > unreadAllowance; isHolder != wasHolder {
		c.setHolder(isHolder)
	}
	if totals.unread.Add(int64(size)) >= maxUnread {
		sweepSoon()
	}
	if size < 0 {
		c.relieved.Broadcast()
	}
}

func (c *conn) setHolder(isHolder bool) {
	holders.Lock()
	defer holders.Unlock()
	if isHolder {
		holders.conns[c] = struct{}{}
	} else {
		delete(holders.conns, c)
	}
}

// overBudget needs the lock. It reports whether the connection must not be read.
func (c *conn) overBudget() bool {
	switch {
	case c.unread <= unreadAllowance:
		return false
	case c.unread <= int(c.flow.streamWindow):
		return totals.unread.Load() > maxUnread+unreadHeadroom
	}
	return totals.unread.Load() > maxUnread
}

func sweepSoon() {
	if holders.sweeping.CompareAndSwap(false, true) {
		contain.After(sweepInterval, sweep)
	}
}

// sweep visits the holders that have at least an average share, and comes again until
// little is left. To stop as soon as the budget had room would leave it all but full.
func sweep() {
	holders.sweeping.Store(false)
	if totals.unread.Load() < sweepTarget {
		return
	}
	defer sweepSoon()
	holders.Lock()
	conns := slices.Collect(maps.Keys(holders.conns))
	holders.Unlock()

	held := 0
	for _, c := range conns {
		c.locked(func() { held += c.unread })
	}
	for _, c := range conns {
		c.locked(func() {
			if c.unread >= held/len(conns) {
				c.resetUnread()
			}
		})
	}
}

// resetUnread needs the lock. The code is one after which etcd's client resumes its watches.
func (c *conn) resetUnread() {
	for _, s := range c.streams {
		if s.in.len() > 0 && s.unreadSince.add(c.home.config.Unread).passed() {
			s.reset(http2.ErrCodeInternal, errUnread)
		}
	}
}
