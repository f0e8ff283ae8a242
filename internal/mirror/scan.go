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

// mvcc limits a read by keys, and a value's size shows only once it is in memory. So a scan
// starts with a few keys, and takes more at a time while its pages stay under scanBytes.
const (
	firstScanKeys = 4
	mostScanKeys  = 256
	scanBytes     = 64 << 10
)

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
	from, end, rev := req.Key, req.RangeEnd, req.Revision
	if len(end) == 0 {
		end = nil
	} else if string(end) == keyspace.Lowest {
		end = []byte{}
	}
	read := func(opts mvcc.RangeOptions) (*mvcc.RangeResult, error) {
		opts.Rev = rev
		page, err := s.readKeys(ctx, from, end, opts)
		if errors.Is(err, mvcc.ErrCompacted) && req.Revision <= 0 {
			return nil, errScanOvertaken
		}
		return page, err
	}

	for limit := int64(firstScanKeys); ; {
		if req.Limit > 0 {
			limit = min(limit, req.Limit-resp.Count)
		}
		page, err := read(mvcc.RangeOptions{Limit: limit, FastKeysOnly: req.KeysOnly})
		if err != nil {
			return nil, err
		}
		if resp.Count == 0 {
			resp.Header.Revision = page.Rev
		}
		if rev <= 0 {
			rev = page.Rev
		}
		if len(page.KVs) == 0 {
			return resp, nil
		}
		resp.Count += int64(len(page.KVs))
		exhausted := end == nil || int64(len(page.KVs)) < limit
		// visit may change the page.
		from, limit = slices.Concat(page.KVs[len(page.KVs)-1].Key, []byte{0}), nextScanKeys(page.KVs)
		wanted := visit(page.KVs)
		if exhausted {
			return resp, nil
		}
		if !wanted || resp.Count == req.Limit {
			break
		}
	}
	rest, err := read(mvcc.RangeOptions{CountOnly: true})
	if err != nil {
		return nil, err
	}
	resp.Count, resp.More = resp.Count+int64(rest.Count), rest.Count > 0
	return resp, nil
}

// nextScanKeys is how many keys to read after this page.
func nextScanKeys(page []*mvccpb.KeyValue) int64 {
	size := 0
	for _, kv := range page {
		size += len(kv.Key) + len(kv.Value)
	}
	keys := int64(len(page))
	return max(1, min(4*keys, mostScanKeys, keys*scanBytes/int64(max(1, size))))
}

// readKeys is one short read of mvcc. Writes wait meanwhile.
func (s *Store) readKeys(ctx context.Context, from, end []byte, opts mvcc.RangeOptions) (*mvcc.RangeResult, error) {
	return guarded(s, func() (*mvcc.RangeResult, error) {
		tx := s.kv.Read(mvcc.SharedBufReadTxMode, traceutil.TODO())
		defer tx.End()
		return tx.Range(ctx, from, end, opts)
	})
}
