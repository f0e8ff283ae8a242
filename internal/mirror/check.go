package mirror

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// Nothing else would notice a row that the disk or the memory has changed. So now and then the
// mirror reads a slice of its keys and a slice of its history, and asks etcd for the same at the
// same revisions. The next check goes on where this one ended.
const (
	// A check compares one part in checkParts of the store, within these bounds in bytes.
	checkParts             = 256
	minChecked, maxChecked = 1 << 20, 16 << 20
	// checkedPage is the bytes that one read of etcd's brings, about.
	checkedPage = 256 << 10
	// Each row of history is a read of its own, in transactions that etcd allows by default.
	checkedRows, rowsPerTxn = 1024, 64
	loudFailures            = 3
	checkTimeout            = time.Minute
)

// errCorrupt marks a store that differs from etcd. As with errDiverged, whatever the sink has been
// served may be wrong.
var errCorrupt = fmt.Errorf("%w: a check has found a difference", errDiverged)

// checks is how far the comparing has got. It belongs to the session's goroutine for that.
type checks struct {
	lastAt time.Time
	// failures counts the checks in a row that were cut short.
	failures int
	// nextKey is empty for the first.
	nextKey []byte
	nextRev int64
}

// keepChecking runs until the session ends, or a check finds a difference.
func (s *session) keepChecking() error {
	for s.ctx.Err() == nil {
		reconfigured, interval := s.reconfigured.Next(), s.settings.Load().Check
		var due <-chan time.Time
		if interval > 0 {
			due = time.After(time.Until(s.checks.lastAt.Add(interval)))
		}
		select {
		case <-s.ctx.Done():
		case <-reconfigured:
		case <-due:
			s.checks.lastAt = time.Now()
			err := s.check()
			if errors.Is(err, errCorrupt) {
				s.counts.checks.Add(1)
				s.counts.differences.Add(1)
				return err
			}
			// One may well fail, as when a compaction overtakes it.
			s.checks.failures++
			if err == nil {
				s.checks.failures = 0
			} else if s.checks.failures == loudFailures {
				s.log.Warn("the mirror cannot be compared with etcd", zap.Error(err))
			}
		}
	}
	return nil
}

func (s *session) check() error {
	if !s.isLive() {
		return nil
	}
	ctx, cancel := context.WithTimeout(s.ctx, checkTimeout)
	defer cancel()
	store, etcd := s.readable.Load(), pb.NewKVClient(s.link.Own())
	budget := min(max(store.backend.SizeInUse()/checkParts, minChecked), maxChecked)
	err := errors.Join(s.checks.keys(ctx, store, etcd, budget), s.checks.history(ctx, store, etcd, budget))
	if err == nil {
		s.counts.checks.Add(1)
	} else if errors.Is(err, errUnreadable) {
		return errors.Join(errCorrupt, err)
	}
	return err
}

// keys compares live keys, and that etcd has no others among them.
func (c *checks) keys(ctx context.Context, store *Store, etcd pb.KVClient, budget int64) error {
	first, end := keyspace.Prefix(store.prefix)
	for budget > 0 {
		req := &pb.RangeRequest{Key: c.nextKey, RangeEnd: end, Revision: store.Rev(), Serializable: true}
		if len(req.Key) == 0 {
			req.Key = first
		}
		var own []*mvccpb.KeyValue
		p := store.pager(req.Key, end, req.Revision)
		for size := 0; p.more && size < checkedPage; {
			page, err := p.next(ctx)
			if err != nil {
				return err
			}
			own, size = append(own, page.KVs...), size+proto.Size(&pb.RangeResponse{Kvs: page.KVs})
		}
		// etcd counts all the keys of a range, so it is given no more than is needed.
		if p.more {
			if bytes.Compare(p.from, req.Key) <= 0 || !store.Covers(req.Key, p.from) {
				return differs(req.Key, req.Revision)
			}
			req.RangeEnd = p.from
		}
		req.Limit = int64(len(own)) + 1
		theirs, err := etcd.Range(ctx, req)
		if err != nil {
			return err
		}
		for i := range max(len(own), len(theirs.Kvs)) {
			if i == len(theirs.Kvs) {
				return differs(own[i].Key, req.Revision)
			} else if i == len(own) || !sameKV(own[i], theirs.Kvs[i]) {
				return differs(theirs.Kvs[i].Key, req.Revision)
			}
		}
		if !p.more {
			c.nextKey = nil
			break
		}
		c.nextKey, budget = p.from, budget-checkedPage
	}
	return nil
}

// history compares rows that etcd has not compacted with what it has for their keys at their revisions.
func (c *checks) history(ctx context.Context, store *Store, etcd pb.KVClient, budget int64) error {
	// A compaction leaves only a part of its own revision.
	from, head := max(store.Horizon()+1, c.nextRev), store.Rev()
	if from > head {
		c.nextRev = 0
		return nil
	}
	var page Page
	if err := store.ReadPage(&page, from, min(store.Skip(from, checkedRows), head+1)); err != nil {
		return err
	}
	c.nextRev = page.Next
	changes := page.Changes
	if len(changes) > checkedRows {
		// The rest of a very large revision is left to the check of the keys.
		c.nextRev = max(changes[checkedRows].Rev, changes[0].Rev+1)
	}
	if c.nextRev > head {
		c.nextRev = 0
	}
	// A transaction can change a key twice, and etcd then shows the second.
	type version struct {
		key string
		rev int64
	}
	latest := map[version]int{}
	for i, change := range changes {
		if _, again := latest[version{string(change.Key), change.Rev}]; change.Deleted && !again && i < checkedRows {
			// etcd would agree that a damaged key is absent.
			if puts, err := store.LastPuts([][]byte{change.Key}, change.Rev-1); err != nil {
				return err
			} else if puts[0] == 0 {
				return differs(change.Key, change.Rev)
			}
		}
		latest[version{string(change.Key), change.Rev}] = i
	}
	var wanted []Change
	for i, change := range changes[:min(len(changes), checkedRows)] {
		if budget -= int64(len(change.Row)); latest[version{string(change.Key), change.Rev}] == i && (budget >= 0 || i == 0) {
			wanted = append(wanted, change)
		}
	}
	for some := range slices.Chunk(wanted, rowsPerTxn) {
		if err := compareRows(ctx, store, etcd, some); err != nil {
			return err
		}
	}
	return nil
}

func compareRows(ctx context.Context, store *Store, etcd pb.KVClient, changes []Change) error {
	reads := new(pb.TxnRequest)
	for _, c := range changes {
		if len(c.Key) == 0 || !store.Covers(c.Key, nil) {
			return differs(c.Key, c.Rev)
		}
		reads.Success = append(reads.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestRange{
			RequestRange: &pb.RangeRequest{Key: c.Key, Revision: c.Rev, Serializable: true},
		}})
	}
	resp, err := etcd.Txn(ctx, reads)
	if err != nil || len(resp.Responses) != len(changes) {
		return err
	}
	for i, c := range changes {
		own := []*mvccpb.KeyValue{{}}
		if proto.Unmarshal(c.Row, own[0]) != nil {
			return differs(c.Key, c.Rev)
		}
		if c.Deleted {
			own = nil
		}
		if !slices.EqualFunc(own, resp.Responses[i].GetResponseRange().GetKvs(), sameKV) {
			return differs(c.Key, c.Rev)
		}
	}
	return nil
}

func differs(key []byte, rev int64) error {
	return fmt.Errorf("%w, at the key %.200q of revision %d", errCorrupt, key, rev)
}
