package quota

import (
	"errors"
	"fmt"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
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

// A write is what one request may store.
type write struct {
	// puts has those of both branches of a transaction, and size is their sum.
	puts     []put
	size     int64
	contends bool
	// growth is the most that the request adds, given the size of each key. What it deletes or shrinks
	// is not set against that, as that may not happen.
	growth func(sizes map[string]int64) int64

	// The ledger's lock guards the rest. Neither is set while the write is under way. revision is
	// that of etcd's reply, and doubtedAt when the call ended without a clear one.
	revision  int64
	doubtedAt time.Time
}

// A put's size is that of its key and value.
type put struct {
	key  string
	size int64
}

func writeOf(req proto.Message) *write {
	w := new(write)
	w.growth = w.add(req)
	return w
}

// add takes a request or a step of one, and returns its growth.
func (w *write) add(req proto.Message) func(map[string]int64) int64 {
	if txn, ok := req.(*pb.TxnRequest); ok {
		success, failure := w.addBranch(txn.Success), w.addBranch(txn.Failure)
		return func(sizes map[string]int64) int64 { return max(success(sizes), failure(sizes)) }
	}
	var p put
	for t := range call.Touches(req) {
		if value, stores := t.Value(); stores {
			key := storedKey(t)
			w.contends = t.Action == call.Contends
			p = put{key, int64(len(key) + len(value))}
			w.puts, w.size = append(w.puts, p), w.size+p.size
		}
	}
	return func(sizes map[string]int64) int64 { return max(0, p.size-sizes[p.key]) }
}

func (w *write) addBranch(ops []*pb.RequestOp) func(map[string]int64) int64 {
	var steps []func(map[string]int64) int64
	for _, op := range ops {
		steps = append(steps, w.add(call.Step(op)))
	}
	return func(sizes map[string]int64) (sum int64) {
		for _, growth := range steps {
			sum += growth(sizes)
		}
		return sum
	}
}

// storedKey knows that etcd names a contender's key after its lease.
func storedKey(t call.Touch) string {
	if t.Action == call.Contends {
		return fmt.Sprintf("%s/%x", t.Key(), *t.Lease)
	}
	return string(t.Key())
}
