package relogin

import (
	"cmp"
	"container/list"
	"context"
	"strconv"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

const (
	// Between fewestTurns and mostTurns logins are at etcd at a time.
	fewestTurns, mostTurns = 2, 64
	// maxWaiting bounds the logins that wait, and maxWaitingOfSource those of one source.
	maxWaiting, maxWaitingOfSource = 100_000, 50_000
)

// A queue lets logins go to etcd a few at a time. Sources take turns, and so do the users of one
// source, since behind a balancer all may have the same. Its users that have logged in before get half
// of its turns, so that a crowd of new ones does not hold them up. The zero value is ready.
//
// A bcrypt takes a core. So etcd gets one more login at a time while they are about as quick as one
// alone, and one fewer when they begin to wait for each other.
type queue struct {
	mu sync.Mutex
	// atEtcd counts the turns under way, of which there may be extra beyond fewestTurns.
	atEtcd, extra int
	widenedAt     time.Time
	// quickest is the time of a login that had etcd to itself, or 0.
	quickest time.Duration
	waiting  line
	// alike has the waiting logins of each digest.
	alike map[digest]map[*line]bool
}

// A line is a waiting login, or lines that take turns: those of the sources, of a source's known and
// new users, of those users, or of a user's logins.
type line struct {
	// size counts the logins in it.
	size  int
	turns list.List
	named map[string]*line

	parent *line
	name   string
	place  *list.Element
	// waiter is nil but for a login.
	waiter *waiter
}

type waiter struct {
	digest digest
	// excused reports whether it can do without a turn.
	excused func() bool
	// called is closed once hasTurn is set.
	called  chan struct{}
	hasTurn bool
}

func (l *line) child(name string) *line {
	if l.named[name] == nil {
		if l.named == nil {
			l.named = map[string]*line{}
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
	for l.waiter == nil {
		first := l.turns.Front()
		l.turns.MoveToBack(first)
		l = first.Value.(*line)
	}
	return l
}

// enter waits until a login has its turn, which lasts until leave, or is excused.
func (q *queue) enter(ctx context.Context, l login, known bool, excused func() bool) (hasTurn bool, _ error) {
	if ctx.Err() != nil {
		return false, context.Cause(ctx)
	}
	w := &waiter{digest: l.digest, excused: excused, called: make(chan struct{})}
	place, err := q.join(l, known, w)
	if err != nil {
		return false, err
	}
	select {
	case <-w.called:
		return w.hasTurn, nil
	case <-ctx.Done():
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if place.size > 0 {
		q.removeLocked(place)
	} else if w.hasTurn {
		q.leaveLocked()
	}
	return false, context.Cause(ctx)
}

func (q *queue) join(l login, known bool, w *waiter) (*line, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	source := q.waiting.named[string(l.source)]
	if q.waiting.size >= maxWaiting || source != nil && source.size >= maxWaitingOfSource {
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	}
	place := q.waiting.child(string(l.source)).child(strconv.FormatBool(known)).child(string(l.user)).add(&line{waiter: w})
	place.resize(1)
	if q.alike == nil {
		q.alike = map[digest]map[*line]bool{}
	}
	if q.alike[l.digest] == nil {
		q.alike[l.digest] = map[*line]bool{}
	}
	q.alike[l.digest][place] = true
	// Its token may have come since it looked.
	if w.excused() {
		q.removeLocked(place)
	}
	q.callLocked()
	return place, nil
}

// removeLocked ends a login's wait.
func (q *queue) removeLocked(place *line) {
	w := place.waiter
	place.resize(-1)
	delete(q.alike[w.digest], place)
	if len(q.alike[w.digest]) == 0 {
		delete(q.alike, w.digest)
	}
	close(w.called)
}

func (q *queue) callLocked() {
	for q.waiting.size > 0 && q.atEtcd < fewestTurns+q.extra {
		place := q.waiting.next()
		q.atEtcd++
		place.waiter.hasTurn = true
		q.removeLocked(place)
	}
}

// excuse lets those logins of a digest go that no longer need a turn.
func (q *queue) excuse(d digest) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for place := range q.alike[d] {
		if place.waiter.excused() {
			q.removeLocked(place)
		}
	}
}

// leave ends a turn.
func (q *queue) leave() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.leaveLocked()
}

func (q *queue) leaveLocked() {
	q.atEtcd--
	q.callLocked()
}

// adapt takes etcd's time for a login whose turn has not ended.
func (q *queue) adapt(took time.Duration, failed bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case failed && took < cmp.Or(q.quickest, usualLoginTime)*3/4:
		// It cost no bcrypt, as for an unknown user, and so says nothing of etcd's load.
	case q.quickest == 0 || took < q.quickest:
		q.quickest = took
	case took > q.quickest*3/2 && q.extra > 0:
		q.extra--
	case took < q.quickest*5/4 && q.waiting.size > 0:
		// A login that began before the last step does not show what came of that.
		if time.Since(q.widenedAt) >= took {
			q.extra, q.widenedAt = min(q.extra+1, mostTurns-fewestTurns), time.Now()
		}
	case q.atEtcd == 1:
		// Logins may have become dearer, as when auth comes on.
		q.quickest = min(took, 2*q.quickest)
	}
}
