package reads

import (
	"context"
	"errors"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/etcdserver/txn"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/budget"
)

// decodedKeySize is what a decoded KeyValue takes beside its key and value.
const decodedKeySize = 128

// errNoRoom ends an attempt at a listing that has outgrown its room.
var errNoRoom = errors.New("the reply has no room")

// A listing builds the reply to one Range from the mirror, within the budget.
//
// The reply's size is not known beforehand. So it is encoded page by page, and its claim grows
// with it for as long as that needs no waiting. Otherwise the listing drops what it has, waits
// for the size that its pages so far suggest, and starts again. It holds neither memory nor the
// store while it waits, and reads the revision that is current when its turn comes.
type listing struct {
	call       *call.Call
	req        *pb.RangeRequest
	dropValues bool

	// estimate is the room to wait for. It at least doubles each time that it proves too low.
	estimate int
}

// read returns the reply, which the call's Room then covers.
func (l *listing) read(ctx context.Context, view View) (*call.Reply, error) {
	attempt := l.readInPages
	if l.req.CountOnly || l.req.SortTarget != pb.RangeRequest_KEY || l.readsAll() {
		attempt = l.readAtOnce
	}
	for {
		pages, err := attempt(ctx, view)
		if err == nil {
			return call.Paged(l.call.Method, pages...), nil
		}
		if !errors.Is(err, errNoRoom) {
			return nil, err
		}
		if err := l.call.Room.WaitForPages(ctx, l.estimate); err != nil {
			return nil, err
		}
	}
}

// readsAll reports whether etcd's code reads the whole range, whatever the limit.
func (l *listing) readsAll() bool {
	return !txn.IsDefaultOrdering(l.req.SortTarget, l.req.SortOrder) || txn.HasRevisionFilters(l.req)
}

func (l *listing) readInPages(ctx context.Context, view View) (mem.BufferSlice, error) {
	reply, size := mem.BufferSlice{nil}, 0
	rest, err := l.scan(ctx, view, l.req, func(page []*mvccpb.KeyValue) int {
		piece := l.encode(&pb.RangeResponse{Kvs: page})
		reply = append(reply, piece)
		size += piece.Len()
		return size
	})
	if err != nil {
		return nil, err
	}
	reply[0] = l.encode(&pb.RangeResponse{Header: rest.Header})
	return append(reply, l.encode(&pb.RangeResponse{More: rest.More, Count: rest.Count})), nil
}

// readAtOnce leaves a request to etcd's code, which decodes all keys before it sorts or filters
// them. A scan first claims the room for those, and for the reply.
func (l *listing) readAtOnce(ctx context.Context, view View) (mem.BufferSlice, error) {
	if !l.req.CountOnly {
		decoded := &pb.RangeRequest{
			Key: l.req.Key, RangeEnd: l.req.RangeEnd, Revision: l.req.Revision,
			KeysOnly: l.req.KeysOnly && l.req.SortTarget != pb.RangeRequest_VALUE,
		}
		if !l.readsAll() {
			decoded.Limit = l.req.Limit
		}
		keys, size := 0, 0
		_, err := l.scan(ctx, view, decoded, func(page []*mvccpb.KeyValue) int {
			keys += len(page)
			size += proto.Size(&pb.RangeResponse{Kvs: page})
			if size <= budget.Small {
				return size
			}
			return 2*size + keys*decodedKeySize
		})
		if err != nil {
			return nil, err
		}
	}
	resp, err := view.Range(ctx, l.req)
	if err != nil {
		return nil, err
	}
	return mem.BufferSlice{l.encode(resp)}, nil
}

// scan gives each page to take, which returns the room that all pages so far need. If that
// cannot be had at once, scan sets l.estimate and returns errNoRoom.
func (l *listing) scan(ctx context.Context, view View, req *pb.RangeRequest, take func([]*mvccpb.KeyValue) int) (*pb.RangeResponse, error) {
	keys, need, fits := 0, 0, true
	rest, err := view.Scan(ctx, req, func(page []*mvccpb.KeyValue) bool {
		keys += len(page)
		need = take(page)
		fits = l.call.Room.TryPages(need)
		return fits
	})
	if err != nil || fits {
		return rest, err
	}
	total := rest.Count
	if req.Limit > 0 {
		total = min(total, req.Limit)
	}
	likely := int64(need) * total / int64(keys)
	// No gRPC message is larger than MaxInt32. The eighth is for writes during the wait.
	l.estimate = max(need, int(min(max(likely+likely/8, 2*int64(l.estimate)), math.MaxInt32)))
	return nil, errNoRoom
}

// encode returns a response, or a part of one.
func (l *listing) encode(resp *pb.RangeResponse) mem.Buffer {
	if l.dropValues {
		for _, kv := range resp.Kvs {
			kv.Value = nil
		}
	}
	return call.Page(resp)
}
