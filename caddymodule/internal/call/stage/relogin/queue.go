package relogin

import (
	"container/list"
	"context"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/caddyetcd/caddy-etcd/internal/account"
)

const (
	// Between fewestTurns and mostTurns logins are at etcd at a time.
	fewestTurns, mostTurns = 2, 64
	// maxWaiting bounds the logins that wait, and maxWaitingOfSource those of one source.
	maxWaiting, maxWaitingOfSource = 100_000, 50_000
	// usualLoginTime is that at bcrypt's default cost.
	usualLoginTime = 50 * time.Millisecond
)

// A queue lets logins go to etcd a few at a time. Sources take turns, and so do the users of one
// source, since behind a balancer all may have the same. The zero value is ready.
//
// A bcrypt takes a core. So etcd gets one more login at a time while they are about as quick as one
// alone, and one fewer when they begin to wait for each other.
type queue struct {
	mu sync.Mutex
	// atEtcd counts the turns under way, of which there may be extra beyond fewestTurns.
	atEtcd, extra int
	// quickest is the time of a login that had etcd to itself, or 0.
	quickest time.Duration
	waiting  line
}

// A line is a waiting login, or lines that take turns: those of the sources, of a source's users, or
// of a user's logins.
type line struct {
	// size counts the logins in it.
	size  int
	turns list.List
	named map[account.Name]*line

	parent *line
	name   account.Name
	place  *list.Element
	// called is closed when a login's turn comes.
	called chan struct{}
}

func (l *line) child(name account.Name) *line {
	if l.named[name] == nil {
		if l.named == nil {
			l.named = map[account.Name]*line{}
		}
		l.named[name] = l.add(&line{name: name})
	}
	return l.named[name]
}

func (l *line) add(child *line) *line {
	child.parent, child.place = l, l.turns.PushBack(child)
	return child
}

// resize counts a login in or out, and removes the lines that are left empty.
func (l *line) resize(by int) {
	for ; l != nil; l = l.parent {
		l.size += by
		if l.size == 0 && l.parent != nil {
			l.parent.turns.Remove(l.place)
			delete(l.parent.named, l.name)
		}
	}
}

// next returns the login whose turn it is, and sends its user and its source to the back.
func (l *line) next() *line {
	for l.called == nil {
		first := l.turns.Front()
		l.turns.MoveToBack(first)
		l = first.Value.(*line)
	}
	return l
}

// enter waits for a login's turn, which lasts until leave.
func (q *queue) enter(ctx context.Context, l login) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	waiter, err := q.join(l)
	if err != nil {
		return err
	}
	select {
	case <-waiter.called:
		return nil
	case <-ctx.Done():
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if waiter.size > 0 {
		waiter.resize(-1)
	} else {
		q.atEtcd--
		q.callLocked()
	}
	return context.Cause(ctx)
}

func (q *queue) join(l login) (*line, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	source := q.waiting.named[l.source]
	if q.waiting.size >= maxWaiting || source != nil && source.size >= maxWaitingOfSource {
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	}
	waiter := q.waiting.child(l.source).child(l.user).add(&line{called: make(chan struct{})})
	waiter.resize(1)
	q.callLocked()
	return waiter, nil
}

func (q *queue) callLocked() {
	for q.waiting.size > 0 && q.atEtcd < fewestTurns+q.extra {
		waiter := q.waiting.next()
		waiter.resize(-1)
		q.atEtcd++
		close(waiter.called)
	}
}

// leave ends a turn. took is etcd's time for it, or 0 if that says nothing of etcd's load.
func (q *queue) leave(took time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if took > 0 {
		q.adaptLocked(took)
	}
	q.atEtcd--
	q.callLocked()
}

func (q *queue) adaptLocked(took time.Duration) {
	switch {
	case q.quickest == 0 || took < q.quickest:
		q.quickest = took
	case took > q.quickest*3/2 && q.extra > 0:
		q.extra--
	case took < q.quickest*5/4 && q.waiting.size > 0:
		q.extra = min(q.extra+1, mostTurns-fewestTurns)
	case q.atEtcd == 1:
		// Logins may have become dearer, as when auth comes on.
		q.quickest = min(took, 2*q.quickest)
	}
}

// loginTime is about what one bcrypt takes etcd.
func (q *queue) loginTime() time.Duration {
	q.mu.Lock()
	defer q.mu.Unlock()
	return max(q.quickest, usualLoginTime)
}
