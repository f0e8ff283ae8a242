package account

import (
	"fmt"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// A Kind says how a call is treated.
type Kind uint8

// The flags of a Kind.
const (
	// Lasting is for a stream or a call that waits, which Disconnect ends.
	Lasting Kind = 1 << iota
	// Streaming is for a call with many replies. They are slowed to the client's read_rate.
	// The single reply of another call is sent whole, and may leave the client in debt.
	Streaming
	// Exempt is for a call that is never limited, and uses up nothing.
	Exempt
)

// An Entrance is how a call has come.
type Entrance struct {
	Policy *Policy
	// Connection may be nil.
	Connection *Connection
}

// A Call is one call's tie to its account. It is the call's rpc.Meter.
type Call struct {
	allowance *allowance
	policy    *Policy
	stream    *rpc.Stream
	// kind is guarded by the account's lock.
	kind Kind
}

// Open ties a call to a client's account until it ends.
func (b *Book) Open(stream *rpc.Stream, name Name, by Entrance, kind Kind) *Call {
	a := b.hold(name)
	if by.Connection != nil {
		by.Connection.note(a)
	}
	b.calls.Add(1)
	t := now()
	a.mu.Lock()
	defer a.mu.Unlock()
	c := &Call{allowance: a.allowanceUnder(by.Policy, t), policy: by.Policy, stream: stream, kind: kind}
	c.allowance.open++
	a.counts.Calls++
	a.recentCalls.add(t)
	if kind&Lasting != 0 {
		a.counts.Streams++
		if a.lasting == nil {
			a.lasting = map[*Call]struct{}{}
		}
		a.lasting[c] = struct{}{}
	}
	stream.Meter = c
	return c
}

// Reopen moves a call to another client's account, where it has a new Call. It must have no watch,
// and nothing may be sending on it.
func (c *Call) Reopen(name Name, by Entrance) *Call {
	a := c.lock()
	a.counts.Calls--
	a.recentCalls.current -= min(1, a.recentCalls.current)
	a.mu.Unlock()
	c.Close()
	a.book.calls.Add(-1)
	return a.book.Open(c.stream, name, by, c.kind)
}

// Of returns a stream's Call. If it has none the result is nil, on which the methods for
// services may be called: Name, AddWatch and RemoveWatch.
func Of(stream *rpc.Stream) *Call {
	c, _ := stream.Meter.(*Call)
	return c
}

// lock returns the account, locked.
func (c *Call) lock() *Account {
	c.allowance.account.mu.Lock()
	return c.allowance.account
}

// Close is called by the stream.
func (c *Call) Close() {
	a := c.lock()
	c.allowance.open--
	if c.kind&Lasting != 0 {
		a.counts.Streams--
		delete(a.lasting, c)
	}
	if a.counts.Streams == 0 {
		a.lasting = nil // A map never shrinks.
	}
	a.mu.Unlock()
	a.book.release(a)
}

// Name is the client's.
func (c *Call) Name() Name {
	if c == nil {
		return ""
	}
	return c.allowance.account.name
}

// AdmitLogin is Admit for a login, which is refused only while too many of its client's have failed.
// Good ones are free: a whole fleet may log in from the address of its balancer, and clientv3 does so
// again before each keep-alive stream.
func (c *Call) AdmitLogin() (holdBack time.Duration, ok bool) {
	a, t := c.lock(), now()
	defer a.mu.Unlock()
	if c.allowance.failedLogins.has(1, t, c.allowance.follow(c.policy).Calls) {
		return 0, true
	}
	return a.refuse(OverCalls, t), false
}

// LoginFailed counts against as many a second as the client may make calls.
func (c *Call) LoginFailed() {
	defer c.lock().mu.Unlock()
	c.allowance.failedLogins.take(now(), c.allowance.follow(c.policy).Calls)
}

// Admit charges the call to its client's rates. If it is not ok, the refusal is to be held back.
// exempt is asked, under no lock, only about a call that would be refused.
func (c *Call) Admit(writes bool, exempt func() bool) (holdBack time.Duration, ok bool) {
	why, short := c.charge(writes)
	if !short {
		return 0, true
	}
	spared := exempt()
	a := c.lock()
	defer a.mu.Unlock()
	if !spared {
		return a.refuse(why, now()), false
	}
	c.kind |= Exempt
	return 0, true
}

// charge takes nothing if the client is short of anything.
func (c *Call) charge(writes bool) (_ Reason, short bool) {
	t := now()
	a := c.lock()
	defer a.mu.Unlock()
	if al := c.allowance; c.kind&Exempt == 0 {
		al.follow(c.policy)
		if why, short := al.shortage(t, writes); short {
			return why, true
		}
		if al.calls.used++; writes {
			al.writes.used++
		}
	}
	return 0, false
}

// CountWrite counts a call that could change the cluster, and that nothing has refused.
func (c *Call) CountWrite() {
	a := c.lock()
	defer a.mu.Unlock()
	a.counts.Writes++
}

// RefuseForQuota counts a write that was admitted, and then found no room.
func (c *Call) RefuseForQuota() {
	a := c.lock()
	defer a.mu.Unlock()
	a.refuse(OverQuota, now())
}

// AddWatch counts a watch until RemoveWatch, or says why the client may not have it.
func (c *Call) AddWatch() (refusal string) {
	if c == nil {
		return ""
	}
	a := c.lock()
	defer a.mu.Unlock()
	if most := c.allowance.follow(c.policy).Watches; most > 0 && c.allowance.watches >= most {
		a.refuse(OverWatches, now())
		return fmt.Sprintf("etcd_proxy: this client has reached its limit on watches (%d)", most)
	}
	c.allowance.watches++
	a.counts.Watches++
	return ""
}

// RemoveWatch undoes AddWatch.
func (c *Call) RemoveWatch() {
	if c != nil {
		a := c.lock()
		defer a.mu.Unlock()
		c.allowance.watches--
		a.counts.Watches--
	}
}
