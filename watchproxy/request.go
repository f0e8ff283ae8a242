package watchproxy

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// Field numbers of WatchRequest and WatchCreateRequest.
const (
	fieldCreateRequest = 1

	fieldRangeEnd       = 2
	fieldStartRevision  = 3
	fieldProgressNotify = 4
	fieldWantPrevKV     = 6
	fieldChosenID       = 7
	fieldWantFragment   = 8
)

type requestKind uint8

const (
	// requestUnknown is ignored, as on etcd.
	requestUnknown requestKind = iota
	requestCreate
	requestCancel
	requestProgress
)

// A request is a decoded WatchRequest. A cancel uses only id.
type request struct {
	kind requestKind
	create
}

// decodeRequest may return slices of msg.
func decodeRequest(msg []byte) (request, error) {
	if c, ok := decodePlainCreate(msg); ok {
		return request{requestCreate, c}, nil
	}
	return decodeAnyRequest(msg)
}

func decodeAnyRequest(msg []byte) (request, error) {
	var req pb.WatchRequest
	if err := rpc.Unmarshal(msg, &req); err != nil {
		return request{}, err
	}
	switch r := req.RequestUnion.(type) {
	case *pb.WatchRequest_CreateRequest:
		in := r.CreateRequest
		c := create{key: in.Key, end: in.RangeEnd, start: in.StartRevision, id: in.WatchId}
		c.set(flagNotify, in.ProgressNotify)
		c.set(flagPrevKV, in.PrevKv)
		c.set(flagFragment, in.Fragment)
		for _, filter := range in.Filters {
			switch filter {
			case pb.WatchCreateRequest_NOPUT:
				c.flags |= flagNoPut
			case pb.WatchCreateRequest_NODELETE:
				c.flags |= flagNoDelete
			}
		}
		return request{requestCreate, c}, nil
	case *pb.WatchRequest_CancelRequest:
		return request{requestCancel, create{id: r.CancelRequest.WatchId}}, nil
	case *pb.WatchRequest_ProgressRequest:
		return request{kind: requestProgress}, nil
	}
	return request{}, nil
}

func (c *create) set(flag watchFlags, on bool) {
	if c.flags &^= flag; on {
		c.flags |= flag
	}
}

// decodePlainCreate decodes the usual create without allocating, since a million
// of them come at once. It leaves anything else to the protobuf library.
func decodePlainCreate(msg []byte) (c create, ok bool) {
	if len(msg) == 0 || uint64(msg[0]) != protowire.EncodeTag(fieldCreateRequest, protowire.BytesType) {
		return c, false
	}
	body, n := protowire.ConsumeBytes(msg[1:])
	if n != len(msg)-1 {
		return c, false
	}
	for len(body) > 0 {
		field, kind := protowire.DecodeTag(uint64(body[0]))
		var v uint64
		switch {
		case kind == protowire.BytesType && field == fieldKey:
			c.key, n = protowire.ConsumeBytes(body[1:])
		case kind == protowire.BytesType && field == fieldRangeEnd:
			c.end, n = protowire.ConsumeBytes(body[1:])
		case kind == protowire.VarintType:
			v, n = protowire.ConsumeVarint(body[1:])
			switch field {
			case fieldStartRevision:
				c.start = int64(v)
			case fieldChosenID:
				c.id = int64(v)
			case fieldProgressNotify:
				c.set(flagNotify, v != 0)
			case fieldWantPrevKV:
				c.set(flagPrevKV, v != 0)
			case fieldWantFragment:
				c.set(flagFragment, v != 0)
			default:
				return c, false
			}
		default:
			return c, false
		}
		if n < 0 {
			return c, false
		}
		body = body[1+n:]
	}
	return c, true
}
