package mirror

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/server/v3/storage/mvcc"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// mvcc limits a read by keys, and a value's size shows only once it is in memory. So a pager
// starts with a few keys, and takes more at a time while its pages stay under pagerBytes.
const (
	firstPagerKeys = 4
	mostPagerKeys  = 256
	pagerBytes     = 64 << 10
)

// A pager reads the keys of a range in order. Writes wait for one page, and nothing is held
// between pages.
type pager struct {
	store *Store
	// from and end are what is left of the range, as mvcc takes it.
	from, end []byte
	// opts are those of the next read, and the caller may change them.
	opts mvcc.RangeOptions
	// more is false once a page has reached the end of the range.
	more bool
}

// pager takes a range as on the wire. If rev is 0, each page is of the store's revision at that time.
func (s *Store) pager(key, end []byte, rev int64) *pager {
	if len(end) == 0 {
		end = nil
	} else if string(end) == keyspace.Lowest {
		end = []byte{}
	}
	return &pager{store: s, from: key, end: end, opts: mvcc.RangeOptions{Rev: rev, Limit: firstPagerKeys}, more: true}
}

// next returns a page, which may be empty and is the caller's own.
func (p *pager) next(ctx context.Context) (*mvcc.RangeResult, error) {
	from, end, opts := p.from, p.end, p.opts
	page, err := guarded(p.store, func() (*mvcc.RangeResult, error) {
		tx := p.store.kv.Read(mvcc.SharedBufReadTxMode, traceutil.TODO())
		defer tx.End()
		return tx.Range(ctx, from, end, opts)
	})
	if err != nil {
		return nil, err
	}
	keys, size := int64(len(page.KVs)), 0
	for _, kv := range page.KVs {
		size += len(kv.Key) + len(kv.Value)
	}
	p.more = end != nil && keys == opts.Limit
	if p.more {
		p.from = slices.Concat(page.KVs[keys-1].Key, []byte{0})
		p.opts.Limit = max(1, min(4*keys, mostPagerKeys, keys*pagerBytes/int64(max(1, size))))
	}
	return page, nil
}

// eachKey visits every key under a prefix, in order. rev is as for a pager.
func (s *Store) eachKey(prefix string, rev int64, visit func(*mvccpb.KeyValue)) error {
	key, end := keyspace.Prefix(prefix)
	for p := s.pager(key, end, rev); p.more; {
		page, err := p.next(s.failed)
		if err != nil {
			return err
		}
		for _, kv := range page.KVs {
			visit(kv)
		}
	}
	return nil
}

var errScanOvertaken = errors.New("a compaction overtook the read")

// Scan gives visit the keys of a valid request, in order and page by page, until that returns
// false. It ignores the request's order, filters and CountOnly. The response is Range's without
// the keys, and has More set if any were left out.
//
// Nothing is held between pages, so a long scan delays no write. In return, one at the
// current revision fails if that is compacted meanwhile.
func (s *Store) Scan(ctx context.Context, req *pb.RangeRequest, visit func([]*mvccpb.KeyValue) bool) (*pb.RangeResponse, error) {
	if s.beyondHorizon(req) {
		return nil, mvcc.ErrCompacted
	}
	return s.ScanHistory(ctx, req, visit)
}

// ScanHistory is Scan for any revision that the store has, even one that etcd has compacted.
func (s *Store) ScanHistory(ctx context.Context, req *pb.RangeRequest, visit func([]*mvccpb.KeyValue) bool) (*pb.RangeResponse, error) {
	resp := &pb.RangeResponse{Header: new(pb.ResponseHeader)}
	p := s.pager(req.Key, req.RangeEnd, req.Revision)
	p.opts.FastKeysOnly = req.KeysOnly
	for p.more {
		if req.Limit > resp.Count {
			p.opts.Limit = min(p.opts.Limit, req.Limit-resp.Count)
		}
		page, err := p.next(ctx)
		switch {
		case errors.Is(err, mvcc.ErrCompacted) && req.Revision <= 0:
			return nil, errScanOvertaken
		case err != nil:
			return nil, err
		case p.opts.CountOnly:
			resp.Count, resp.More = resp.Count+int64(page.Count), page.Count > 0
			return resp, nil
		}
		if resp.Count == 0 {
			resp.Header.Revision = page.Rev
		}
		if p.opts.Rev <= 0 {
			p.opts.Rev = page.Rev
		}
		resp.Count += int64(len(page.KVs))
		wanted := len(page.KVs) > 0 && visit(page.KVs)
		// The rest are counted in one last read.
		p.opts.CountOnly = !wanted || resp.Count == req.Limit
	}
	return resp, nil
}
