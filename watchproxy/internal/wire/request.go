package wire

import (
	"slices"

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

// Flags are the options of a watch.
type Flags uint8

// The options. The two highest bits are left to whoever keeps the watch.
const (
	PrevKV Flags = 1 << iota
	NoPut
	NoDelete
	Fragment
	// Notify is progress_notify.
	Notify
)

// A Create is a request for a watch.
type Create struct {
	Key, End  []byte
	Start, ID int64
	Flags     Flags
}

// A Kind is what a request asks for.
type Kind uint8

// The kinds.
const (
	// Unknown is ignored, as on etcd.
	Unknown Kind = iota
	CreateWatch
	CancelWatch
	RequestProgress
)

// A Request is a decoded WatchRequest. A cancel uses only ID.
type Request struct {
	Kind Kind
	Create
}

// Decode may return slices of msg.
func Decode(msg []byte) (Request, error) {
	if c, ok := decodePlainCreate(msg); ok {
		return Request{CreateWatch, c}, nil
	}
	return decodeAnyRequest(msg)
}

func decodeAnyRequest(msg []byte) (Request, error) {
	var req pb.WatchRequest
	if err := rpc.Unmarshal(msg, &req); err != nil {
		return Request{}, err
	}
	switch r := req.RequestUnion.(type) {
	case *pb.WatchRequest_CreateRequest:
		in := r.CreateRequest
		c := Create{Key: in.Key, End: in.RangeEnd, Start: in.StartRevision, ID: in.WatchId}
		c.set(Notify, in.ProgressNotify)
		c.set(PrevKV, in.PrevKv)
		c.set(Fragment, in.Fragment)
		c.set(NoPut, slices.Contains(in.Filters, pb.WatchCreateRequest_NOPUT))
		c.set(NoDelete, slices.Contains(in.Filters, pb.WatchCreateRequest_NODELETE))
		return Request{CreateWatch, c}, nil
	case *pb.WatchRequest_CancelRequest:
		return Request{CancelWatch, Create{ID: r.CancelRequest.WatchId}}, nil
	case *pb.WatchRequest_ProgressRequest:
		return Request{Kind: RequestProgress}, nil
	}
	return Request{}, nil
}

func (c *Create) set(flag Flags, on bool) {
	if c.Flags &^= flag; on {
		c.Flags |= flag
	}
}

// decodePlainCreate decodes the usual create without allocating, since a million
// of them come at once. It leaves anything else to the protobuf library.
func decodePlainCreate(msg []byte) (c Create, ok bool) {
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
			c.Key, n = protowire.ConsumeBytes(body[1:])
		case kind == protowire.BytesType && field == fieldRangeEnd:
			c.End, n = protowire.ConsumeBytes(body[1:])
		case kind == protowire.VarintType:
			v, n = protowire.ConsumeVarint(body[1:])
			switch field {
			case fieldStartRevision:
				c.Start = int64(v)
			case fieldChosenID:
				c.ID = int64(v)
			case fieldProgressNotify:
				c.set(Notify, v != 0)
			case fieldWantPrevKV:
				c.set(PrevKV, v != 0)
			case fieldWantFragment:
				c.set(Fragment, v != 0)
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
