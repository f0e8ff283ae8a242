package mirror

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
)

// probesPerRead is how many revisions are tried in one read of mvcc. Writes wait meanwhile.
const probesPerRead = 128

// A VersionQuery asks for one key's changes, newest first.
type VersionQuery struct {
	Key []byte
	// From is the newest revision of interest. Zero is the store's.
	From int64
	// The reading stops once it has Limit changes or Bytes of values, or has taken Patience.
	// It always makes some progress first.
	Limit, Bytes int
	Patience     time.Duration
}

// Versions are some of a key's changes, newest first.
type Versions struct {
	// Events are as a watch would have given them.
	Events []*mvccpb.Event
	// Next is the From of the query that goes on from here, or 0 if the store knows of no more.
	Next int64
}

// Versions reads a key's history backwards, through its deletions and its earlier lives.
//
// While the key lives, each put leads to the one before: that is what the key held one revision
// earlier. Nothing leads across a time in which the key did not exist, as mvcc does not show its
// list of a key's revisions, and a life may be one revision long. So there each revision that has
// changes is tried in turn. That reads only mvcc's index, whatever was written to other keys.
func (s *Store) Versions(ctx context.Context, q VersionQuery) (Versions, error) {
	var found Versions
	rev, size, began := s.Rev(), 0, time.Now()
	if q.From > 0 {
		rev = min(rev, q.From)
	}
	for s.holds(rev) {
		if ctx.Err() != nil {
			return Versions{}, context.Cause(ctx)
		}
		step, err := s.stepBack(q.Key, rev)
		if errors.Is(err, mvcc.ErrCompacted) {
			break
		} else if err != nil {
			return Versions{}, err
		}
		if step.event != nil {
			found.Events = append(found.Events, step.event)
			size += len(step.event.Kv.Value)
		}
		rev = step.next
		spent := len(found.Events) >= q.Limit || size >= q.Bytes || time.Since(began) >= q.Patience
		if spent && s.holds(rev) {
			found.Next = rev
			break
		}
	}
	return found, nil
}

// holds reports whether a past revision can have keys, and can still be read.
func (s *Store) holds(rev int64) bool { return rev >= max(firstWrite, s.Compacted()) }

// A backStep has a key's last change up to some revision, if that was near enough to be found.
// All of its other changes up to then are at next or before.
type backStep struct {
	event *mvccpb.Event
	next  int64
}

func (s *Store) stepBack(key []byte, from int64) (backStep, error) {
	return guarded(s, func() (backStep, error) {
		tx := s.kv.Read(mvcc.SharedBufReadTxMode, traceutil.TODO())
		defer tx.End()
		now, err := tx.Range(context.Background(), key, nil, mvcc.RangeOptions{Rev: from})
		if err != nil {
			return backStep{}, err
		}
		if len(now.KVs) > 0 {
			return backStep{&mvccpb.Event{Kv: now.KVs[0]}, now.KVs[0].ModRevision - 1}, nil
		}
		// The key does not exist at absent, nor at any revision from there to from.
		absent := from
		for probes := 0; probes < probesPerRead; probes, absent = probes+1, absent-1 {
			if absent = s.lastChanged(absent); absent <= firstWrite {
				return backStep{}, nil
			}
			before, err := tx.Range(context.Background(), key, nil, mvcc.RangeOptions{Rev: absent - 1, CountOnly: true})
			if err != nil {
				return backStep{}, err
			}
			if before.Count > 0 {
				deletion := &mvccpb.Event{Type: mvccpb.Event_DELETE, Kv: &mvccpb.KeyValue{Key: key, ModRevision: absent}}
				return backStep{deletion, absent - 1}, nil
			}
		}
		return backStep{next: absent}, nil
	})
}
