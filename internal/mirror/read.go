package mirror

import (
	"bytes"
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/server/v3/etcdserver/txn"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.uber.org/zap"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// pageBytes is the size after which a Page ends at the next whole revision.
const pageBytes = 1 << 20

// A Page is a run of whole revisions, copied out of the store. Reading into it
// again reuses its memory, but for what Revisions has returned of several changes.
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
		revs, rows := rowsBetween(tx, from, to)
		for i, row := range rows {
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

// rowsBetween returns mvcc's rows from one revision up to another, in order. They are valid
// for as long as tx.
func rowsBetween(tx backend.ReadTx, from, to int64) (revs, rows [][]byte) {
	// With a limit, UnsafeRange would prefer buffered rows to older ones.
	revs, rows = tx.UnsafeRange(schema.Key, revKey(from, 0), revKey(to, 0), 0)
	// The backend's cached copy of its write buffer outlives a commit, and then repeats
	// the file's last rows.
	kept := min(1, len(revs))
	for i := 1; i < len(revs); i++ {
		if bytes.Compare(revs[i], revs[kept-1]) > 0 {
			revs[kept], rows[kept] = revs[i], rows[i]
			kept++
		}
	}
	return revs[:kept], rows[:kept]
}

// Revisions appends the changes of each of the page's revisions. One that has several
// gets memory of its own, as responses go on referring to those.
func (p *Page) Revisions(revisions [][]Change) [][]Change {
	for rest := p.Changes; len(rest) > 0; {
		n, size := 0, 0
		for ; n < len(rest) && rest[n].Rev == rest[0].Rev; n++ {
			size += len(rest[n].Row)
		}
		changes := rest[:n]
		if rest = rest[n:]; n > 1 {
			changes = slices.Clone(changes)
			own := make([]byte, 0, size)
			for i := range changes {
				c := &changes[i]
				own = append(own, c.Row...)
				c.Row = own[len(own)-len(c.Row):]
				c.Key, _ = SplitRow(c.Row)
			}
		}
		revisions = append(revisions, changes)
	}
	return revisions
}

func revKey(main, sub int64) []byte {
	return mvcc.RevToBytes(mvcc.Revision{Main: main, Sub: sub}, mvcc.NewRevBytes())
}

// markAt is the mark of the history up to a revision.
func (s *Store) markAt(upTo int64) (m mark, err error) {
	var page Page
	rev := s.lastChanged(upTo)
	err = s.ReadPage(&page, rev, rev+1)
	m.advance(rev, page.Changes)
	m.upTo, m.whole = upTo, rev > max(1, s.Compacted())
	return m, err
}

// Previous returns the row that each change replaced. As on etcd, that is nil if the key
// did not exist or the revision before is compacted. Writes wait meanwhile.
func (s *Store) Previous(changes []Change) ([][]byte, error) {
	rows := make([][]byte, len(changes))
	replaces := func(c Change) bool { return c.Deleted || !c.Created() }
	if !slices.ContainsFunc(changes, replaces) {
		return rows, nil
	}
	return guarded(s, func() ([][]byte, error) {
		tx := s.kv.Read(mvcc.SharedBufReadTxMode, traceutil.TODO())
		defer tx.End()
		for i, c := range changes {
			if !replaces(c) || c.Rev <= tx.FirstRev() {
				continue
			}
			result, err := tx.Range(context.Background(), c.Key, nil, mvcc.RangeOptions{Rev: c.Rev - 1})
			if err == nil && len(result.KVs) > 0 {
				rows[i], err = proto.Marshal(result.KVs[0])
			}
			if err != nil {
				return nil, err
			}
		}
		return rows, nil
	})
}

// LastPuts returns the revision of the put that each key had at rev, or 0 if it did not
// exist then. It reads only mvcc's index.
func (s *Store) LastPuts(keys [][]byte, rev int64) ([]int64, error) {
	return guarded(s, func() ([]int64, error) {
		tx := s.kv.Read(mvcc.SharedBufReadTxMode, traceutil.TODO())
		defer tx.End()
		puts := make([]int64, len(keys))
		for i, key := range keys {
			result, err := tx.Range(context.Background(), key, nil, mvcc.RangeOptions{Rev: rev, FastKeysOnly: true})
			if err != nil {
				return nil, err
			}
			if len(result.KVs) > 0 {
				puts[i] = result.KVs[0].ModRevision
			}
		}
		return puts, nil
	})
}

// Range answers a valid request with etcd's own code. The header holds only the
// revision, and errors are mvcc's.
func (s *Store) Range(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	if s.beyondHorizon(req) {
		return nil, mvcc.ErrCompacted
	}
	return guarded(s, func() (*pb.RangeResponse, error) {
		resp, _, err := txn.Range(ctx, zap.NewNop(), s.kv, req, true)
		return resp, err
	})
}

// beyondHorizon reports whether etcd would refuse a read as compacted.
func (s *Store) beyondHorizon(req *pb.RangeRequest) bool {
	return 0 < req.Revision && req.Revision < s.Horizon()
}
