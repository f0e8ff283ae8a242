package call

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

// maxHeaderSize is how far into a reply its ResponseHeader can reach.
const maxHeaderSize = 64

// A Reply is one encoded message, from etcd or from the proxy. It stays bytes unless a stage asks.
type Reply struct {
	// These are from its header, and are 0 if it has none.
	Cluster, Term uint64
	Revision      int64
	// Next is nil unless more may follow. It returns nil at the end of the stream.
	Next func() (*Reply, error)

	pieces mem.BufferSlice
	// paged is whether each piece has only whole fields, and may be written to.
	paged bool
}

// Received returns the reply that etcd has sent to a method, cut into pieces anywhere.
func Received(m *Method, pieces mem.BufferSlice) *Reply {
	var start [maxHeaderSize]byte
	header := field(start[:pieces.CopyTo(start[:])], 1)
	if m.Path == pb.KV_RangeStream_FullMethodName {
		header = field(header, 1)
	}
	r := &Reply{pieces: pieces}
	r.Cluster, r.Revision, r.Term = readHeader(header)
	return r
}

// Paged returns a reply that was built in pages. An encoded message is its encoded fields, one after
// another, so each page can be a message that has some of them.
func Paged(m *Method, pages ...mem.Buffer) *Reply {
	r := Received(m, pages)
	r.paged = true
	return r
}

// Page encodes a reply, or a part of one.
func Page(msg proto.Message) mem.Buffer {
	encoded, _ := proto.Marshal(msg) // Only a string that is not UTF-8 fails, and decoding lets none in.
	return mem.SliceBuffer(encoded)
}

// Decode leaves the reply as it is.
func (r *Reply) Decode(into proto.Message) error {
	whole := r.pieces.MaterializeToBuffer(mem.DefaultBufferPool())
	defer whole.Free()
	return proto.Unmarshal(whole.ReadOnlyData(), into)
}

// Edit decodes the reply into msg, for edit to change.
func (r *Reply) Edit(msg proto.Message, edit func() error) error {
	if err := r.Decode(msg); err != nil {
		return err
	}
	r.pieces.Free()
	r.pieces = nil
	err := edit()
	r.pieces, r.paged = mem.BufferSlice{Page(msg)}, true
	return err
}

// Rewrite gives rewrite each run of whole fields, which it may change in place.
func (r *Reply) Rewrite(rewrite func(fields []byte) ([]byte, error)) error {
	if !r.paged {
		whole := r.pieces.Materialize()
		r.pieces.Free()
		r.pieces, r.paged = mem.BufferSlice{mem.SliceBuffer(whole)}, true
	}
	for i, page := range r.pieces {
		fields, err := rewrite(page.ReadOnlyData())
		if err != nil {
			return err
		}
		r.pieces[i] = mem.SliceBuffer(fields)
	}
	return nil
}

// Each has f see the reply now, and those that follow it as they come. r may be nil.
func (r *Reply) Each(f func(*Reply) error) (*Reply, error) {
	if r == nil {
		return nil, nil
	}
	if next := r.Next; next != nil {
		r.Next = func() (*Reply, error) {
			following, err := next()
			if err != nil {
				return nil, err
			}
			return following.Each(f)
		}
	}
	return r, f(r)
}

// Send writes a reply and those that follow it to the caller, each within the budget. r may be nil.
func (c *Call) Send(r *Reply) error {
	for r != nil {
		if err := c.Room.fit(c.Stream.Context(), r.pieces.Len(), c.Writes); err != nil {
			return err
		}
		err := c.Stream.SendPieces(r.pieces)
		if err != nil || r.Next == nil {
			return err
		}
		if err := c.Stream.Flush(); err != nil {
			return err
		}
		c.Room.Release()
		r, err = r.Next()
		if err != nil {
			return err
		}
	}
	return nil
}
