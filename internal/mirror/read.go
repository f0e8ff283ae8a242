package mirror

import (
	"bytes"
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/etcdserver/txn"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.uber.org/zap"
	"google.golang.org/protobuf/encoding/protowire"
)

// pageBytes is the size after which a Page ends at the next whole revision.
const pageBytes = 1 << 20

// A Page is a run of whole revisions, copied out of the store. Reading into it
// again reuses its memory.
type Page struct {
	Changes []Change
	// Next is the first revision that the page does not cover.
	Next int64
	buf  []byte
}

// ReadPage reads at least the revision from, and none from to onwards.
func (s *Store) ReadPage(into *Page, from, to int64) (err error) {
	p := Page{Changes: into.Changes[:0], Next: to, buf: into.buf[:0]}
	if cap(p.buf) > 4*pageBytes {
		p = Page{Next: to}
	}
	*into, err = guarded(s, func() (Page, error) {
		tx := s.backend.ConcurrentReadTx()
		tx.RLock()
		defer tx.RUnlock()
		// With a limit, UnsafeRange would prefer buffered rows to older ones.
		revs, rows := tx.UnsafeRange(schema.Key, revKey(from, 0), revKey(to, 0), 0)
		var last []byte
		for i, row := range rows {
			// The backend's cached copy of its write buffer outlives a commit, and
			// then repeats the file's last rows.
			if bytes.Compare(revs[i], last) <= 0 {
				continue
			}
			last = revs[i]
			c := Change{Rev: mvcc.BytesToRev(revs[i]).Main, Deleted: mvcc.IsTombstone(revs[i])}
			if len(p.buf) >= pageBytes && c.Rev != p.Changes[len(p.Changes)-1].Rev {
				p.Next = c.Rev
				break
			}
			start := len(p.buf)
			p.buf = append(p.buf, row...)
			if c.Deleted {
				// A stored tombstone is only a key; its event has the revision.
				p.buf = protowire.AppendVarint(protowire.AppendTag(p.buf, fieldModRevision, protowire.VarintType), uint64(c.Rev))
			}
			c.Row = p.buf[start:]
			c.Key, _ = SplitRow(c.Row)
			p.Changes = append(p.Changes, c)
		}
		return p, nil
	})
	return err
}

func revKey(main, sub int64) []byte {
	return mvcc.RevToBytes(mvcc.Revision{Main: main, Sub: sub}, mvcc.NewRevBytes())
}

// markAt is the mark of the history up to rev.
func (s *Store) markAt(rev int64) (m mark, err error) {
	var page Page
	err = s.ReadPage(&page, rev, rev+1)
	m.advance(rev, page.Changes)
	return m, err
}

// Previous returns key as it was before rev. As on etcd, that is nil if the key
// did not exist or the revision before is compacted.
func (s *Store) Previous(key []byte, rev int64) (*mvccpb.KeyValue, error) {
	return guarded(s, func() (*mvccpb.KeyValue, error) {
		result, err := s.kv.Range(context.Background(), key, nil, mvcc.RangeOptions{Rev: rev - 1})
		if errors.Is(err, mvcc.ErrCompacted) {
			return nil, nil
		}
		if err != nil || len(result.KVs) == 0 {
			return nil, err
		}
		return result.KVs[0], nil
	})
}

// Range answers a valid request with etcd's own code. The header holds only the
// revision, and errors are mvcc's.
func (s *Store) Range(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	return guarded(s, func() (*pb.RangeResponse, error) {
		resp, _, err := txn.Range(ctx, zap.NewNop(), s.kv, req, true)
		return resp, err
	})
}
