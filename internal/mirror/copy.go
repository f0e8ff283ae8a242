package mirror

import (
	"bytes"
	"context"
	"errors"
	"math"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"google.golang.org/protobuf/proto"
)

// catchUpRevisions bounds one read of catchUp.
const catchUpRevisions = 1024

// copyTo returns a new store under dir, with all that s held at one instant and none of its
// free pages. s may be written meanwhile.
func (s *Store) copyTo(ctx context.Context, dir string) (*Store, error) {
	return buildStore(dir, s.prefix, func(fresh *Store) error {
		if err := fresh.openBackend(); err != nil {
			return err
		}
		return s.guard(func() error { return copyRows(ctx, s.backend.ConcurrentReadTx(), fresh) })
	})
}

func copyRows(ctx context.Context, from backend.ReadTx, to *Store) error {
	from.RLock()
	defer from.RUnlock()
	scheduled, _ := mvcc.UnsafeReadScheduledCompact(from)
	finished, _ := mvcc.UnsafeReadFinishedCompact(from)
	err := to.createBuckets(scheduled, finished)
	revs, rows := rowsBetween(from, 0, math.MaxInt64)
	for err == nil && len(rows) > 0 {
		// The rows are copied here, so that a fault in the old file is the old store's.
		var batchRevs, batch [][]byte
		for size := 0; size < commitBytes && len(rows) > 0; revs, rows = revs[1:], rows[1:] {
			batchRevs, batch = append(batchRevs, bytes.Clone(revs[0])), append(batch, bytes.Clone(rows[0]))
			size += len(rows[0])
		}
		err = errors.Join(ctx.Err(), to.write(func(tx backend.BatchTx) error {
			for i, row := range batch {
				tx.UnsafeSeqPut(schema.Key, batchRevs[i], row)
			}
			return nil
		}))
	}
	return err
}

// catchUp applies the revisions that another store of the same history has now, and s lacks.
func (s *Store) catchUp(other *Store) error {
	var page Page
	for head := other.Rev(); s.Rev() < head; {
		from := s.Rev() + 1
		if err := other.ReadPage(&page, from, min(other.Skip(from, catchUpRevisions), head+1)); err != nil {
			return err
		}
		if from < other.Compacted() {
			return mvcc.ErrCompacted
		}
		for _, changes := range page.Revisions(nil) {
			events, err := eventsOf(changes)
			if err == nil {
				_, err = s.Apply(events)
			}
			if err = errors.Join(err, s.commitIfDue()); err != nil {
				return err
			}
		}
		if err := s.Advance(page.Next - 1); err != nil {
			return err
		}
	}
	return nil
}

// eventsOf undoes changesOf.
func eventsOf(changes []Change) ([]*mvccpb.Event, error) {
	events := make([]*mvccpb.Event, len(changes))
	for i, c := range changes {
		events[i] = &mvccpb.Event{Kv: new(mvccpb.KeyValue)}
		if c.Deleted {
			events[i].Type = mvccpb.Event_DELETE
		}
		if err := proto.Unmarshal(c.Row, events[i].Kv); err != nil {
			return nil, err
		}
	}
	return events, nil
}
