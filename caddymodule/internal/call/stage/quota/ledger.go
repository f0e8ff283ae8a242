package quota

import (
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// doubtTime is how long after its call has ended etcd may still make a write. It is longer than
	// etcd's own timeout, by default.
	doubtTime = 10 * time.Second
	// maxDoubts is how many writes of unknown outcome stop new contenders for locks, which can make
	// such writes at will.
	maxDoubts = 10_000
)

// Why a write does not fit: it would not even alone, or beside those under way, or beside those in doubt.
var (
	errFull     = errors.New("the namespace is full")
	errUnderWay = errors.New("other writes may take the room")
	errInDoubt  = status.Error(codes.Unavailable, "etcd_proxy: the quota's room is held for earlier writes that etcd has not answered; try again")
)

// A Ledger has the writes to one namespace that the mirror may not have yet. All handlers of that
// namespace must share it, across reloads too. The zero value is ready.
type Ledger struct {
	// ended tells that a write is no longer under way.
	ended wake.Signal

	mu     sync.Mutex
	writes map[*write]struct{}
}

// enter adds w, if the invariant holds with it or it adds nothing.
func (l *Ledger) enter(w *write, limit int64, gauge mirror.Gauge) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	usage := gauge(nil)
	pending, doubts := l.pruneLocked(usage)
	if w.contends && doubts >= maxDoubts {
		return errInDoubt
	}
	// Far from the limit, no key needs to be looked up.
	if usage.Bytes+pending+w.size > limit {
		if err := l.fitsLocked(w, limit, gauge); err != nil {
			return err
		}
	}
	if l.writes == nil {
		l.writes = map[*write]struct{}{}
	}
	l.writes[w] = struct{}{}
	return nil
}

// pruneLocked forgets the writes that are in usage, or never will be, and sums up the others.
func (l *Ledger) pruneLocked(usage mirror.Usage) (size int64, doubts int) {
	for w := range l.writes {
		// A revision above the floor is of a history that has been replaced.
		mirrored := w.revision > 0 && (w.revision <= usage.Revision || w.revision > usage.Floor)
		doubted := !w.doubtedAt.IsZero()
		if mirrored || doubted && usage.CurrentAt.Sub(w.doubtedAt) > doubtTime {
			delete(l.writes, w)
			continue
		}
		size += w.size
		if doubted {
			doubts++
		}
	}
	return size, doubts
}

func (l *Ledger) fitsLocked(w *write, limit int64, gauge mirror.Gauge) error {
	sizes := map[string]int64{}
	for _, p := range w.puts {
		sizes[p.key] = 0
	}
	for other := range l.writes {
		for _, p := range other.puts {
			sizes[p.key] = 0
		}
	}
	total := gauge(sizes).Bytes
	fits := func() bool {
		growth := w.growth(sizes)
		return growth == 0 || total+growth <= limit
	}
	// suppose lets some of the ledger's writes happen.
	suppose := func(doubted bool) {
		for other := range l.writes {
			if other.doubtedAt.IsZero() == doubted {
				continue
			}
			for _, p := range other.puts {
				growth := max(0, p.size-sizes[p.key])
				total, sizes[p.key] = total+growth, sizes[p.key]+growth
			}
		}
	}

	if !fits() {
		return errFull
	}
	suppose(false)
	if !fits() {
		return errUnderWay
	}
	suppose(true)
	if !fits() {
		return errInDoubt
	}
	return nil
}

// made is for a write that etcd has answered.
func (l *Ledger) made(w *write, revision int64) { l.end(func() { w.revision = max(1, revision) }) }

// doubt is for one that etcd may have made, or may yet make.
func (l *Ledger) doubt(w *write) { l.end(func() { w.doubtedAt = time.Now() }) }

// drop is for one that etcd has refused, or never got.
func (l *Ledger) drop(w *write) { l.end(func() { delete(l.writes, w) }) }

func (l *Ledger) end(note func()) {
	defer l.ended.Broadcast()
	l.mu.Lock()
	defer l.mu.Unlock()
	note()
}
