package mirror

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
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
