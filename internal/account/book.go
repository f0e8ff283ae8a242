package account

import (
	"container/list"
	"iter"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// maxIdle is how many accounts are kept of clients that have nothing open, and as many again of
// such clients that are being limited.
const maxIdle = 50_000

// Unavailable lets a client come back, as it would after losing its connection.
var errDisconnected = status.Error(codes.Unavailable, "etcd_proxy: an operator has disconnected this client")

// A Book is the accounts of one cluster's clients. The zero value is ready.
type Book struct {
	// Logins and Heat have locks of their own.
	Logins Logins
	Heat   Heat

	calls   atomic.Int64
	refused [Reasons]atomic.Int64

	mu       sync.Mutex
	accounts map[Name]*Account
	// idle has the accounts that nothing holds, oldest first. One that is being limited when
	// its time is up goes to restrained, from which no newcomer can push it.
	idle, restrained list.List
}

// hold returns a client's account, which stays until it is released.
func (b *Book) hold(name Name) *Account {
	b.mu.Lock()
	defer b.mu.Unlock()
	a := b.accounts[name]
	if a == nil {
		if b.accounts == nil {
			b.accounts = map[Name]*Account{}
		}
		a = &Account{book: b, name: name}
		b.accounts[name] = a
	}
	a.holds++
	a.moveTo(nil)
	return a
}

func (b *Book) release(a *Account) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if a.holds--; a.holds > 0 {
		return
	}
	if a.moveTo(&b.idle); b.idle.Len() > maxIdle {
		t := now()
		if oldest := b.restrained.Front(); oldest != nil {
			b.review(oldest.Value.(*Account), t)
		}
		b.review(b.idle.Front().Value.(*Account), t)
	}
}

// review forgets an account, unless it is being limited and there is room. It needs b.mu.
func (b *Book) review(a *Account, t instant) {
	if a.moveTo(nil); b.restrained.Len() < maxIdle && a.restrained(t) {
		a.moveTo(&b.restrained)
	} else {
		delete(b.accounts, a.name)
	}
}

// moveTo puts the account last in a queue, or in none. It needs the book's lock.
func (a *Account) moveTo(queue *list.List) {
	if a.queue != nil {
		a.queue.Remove(a.place)
	}
	if a.queue, a.place = queue, nil; queue != nil {
		a.place = queue.PushBack(a)
	}
}

func (b *Book) find(name Name) *Account {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.accounts[name]
}

// doubtRate is how many times a second etcd may be asked in vain about what one client claims: that
// a token is its own, or that a lease or a lock exists.
const doubtRate = 20

// MayDoubt reports whether etcd may be asked about another claim of this client's.
func (b *Book) MayDoubt(name Name) bool {
	a := b.find(name)
	if a == nil {
		return true
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.doubts.has(1, now(), doubtRate)
}

// Doubted counts a claim that etcd has not confirmed.
func (b *Book) Doubted(name Name) {
	a := b.hold(name)
	defer b.release(a)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.doubts.take(now(), doubtRate)
}

// Disconnect ends a client's streams and waiting calls, and returns how many there were.
func (b *Book) Disconnect(name Name) (ended int, known bool) {
	a := b.find(name)
	if a == nil {
		return 0, false
	}
	// All are found before any is ended, so that those which come back at once stay.
	streams := slices.Collect(wake.Walk(&a.mu, &a.lasting, func(c *Call, _ struct{}) (*rpc.Stream, bool) {
		delete(a.lasting, c)
		return c.stream, true
	}))
	for _, stream := range streams {
		stream.Abort(errDisconnected)
	}
	return len(streams), true
}

// A Statement is an account at one moment.
type Statement struct {
	Name Name
	Counts
	// Rate is the client's calls a second, over the last 30 to 60 s.
	Rate float64
}

// Statements yields every account, in no order.
func (b *Book) Statements() iter.Seq[Statement] {
	t := now()
	span := t.recentSpan().Seconds()
	return wake.Walk(&b.mu, &b.accounts, func(name Name, a *Account) (Statement, bool) {
		a.mu.Lock()
		defer a.mu.Unlock()
		return Statement{name, a.counts, float64(a.recentCalls.count(t)) / span}, true
	})
}

// Totals are a Book's counts. Calls and Refused include those of accounts that are forgotten.
type Totals struct {
	Accounts, Calls int64
	Refused         Refusals
}

// Totals is cheap.
func (b *Book) Totals() Totals {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := Totals{Accounts: int64(len(b.accounts)), Calls: b.calls.Load()}
	for why := range Reasons {
		t.Refused[why] = b.refused[why].Load()
	}
	return t
}
