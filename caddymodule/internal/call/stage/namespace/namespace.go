// Package namespace keeps a handler's clients under a prefix that they never see.
package namespace

import (
	"context"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/leaseid"
)

// Stage has the keys of requests moved into the namespace as they are decoded, and takes those of
// replies out of it. It comes before the request is read, so that all other stages see keys as they
// are stored.
type Stage struct {
	Prefix keyspace.Namespace
	Leases leaseid.Space
}

// Concerns takes the methods that a namespace offers.
func (Stage) Concerns(m *call.Method) bool { return m.Has(call.Confined) }

// Handle strips each reply.
func (s Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	c.Namespace, c.Leases = s.Prefix, s.Leases
	c.Room.Expect(call.RewriteCopies)
	reply, err := next(ctx, c)
	if err != nil {
		return nil, err
	}
	response := c.Method.Response.Descriptor()
	return reply.Each(func(r *call.Reply) error {
		return r.Rewrite(func(fields []byte) ([]byte, error) { return s.strip(fields, response) })
	})
}

// holdsKey reports whether a field of a reply has a key, or the name of an election.
func holdsKey(field protoreflect.FieldDescriptor) bool {
	switch field.FullName() {
	case "mvccpb.KeyValue.key", "etcdserverpb.LeaseTimeToLiveResponse.keys", "v3lockpb.LockResponse.key",
		"v3electionpb.LeaderKey.key", "v3electionpb.LeaderKey.name":
		return true
	}
	return false
}

// strip takes the prefix off each key in an encoded message, and leaves out any key that lacks it.
// It works in place, and so takes no memory: a field never grows, so writing never overtakes reading.
func (s Stage) strip(msg []byte, kind protoreflect.MessageDescriptor) (_ []byte, err error) {
	out, fields := msg[:0], kind.Fields()
	for rest := msg; len(rest) > 0; {
		number, wireType, size := protowire.ConsumeField(rest)
		if size < 0 {
			return nil, protowire.ParseError(size)
		}
		whole := rest[:size]
		rest = rest[size:]
		field := fields.ByNumber(number)
		if wireType != protowire.BytesType || field == nil {
			out = append(out, whole...)
			continue
		}

		_, _, tagSize := protowire.ConsumeTag(whole)
		value, _ := protowire.ConsumeBytes(whole[tagSize:])
		if inner := field.Message(); inner != nil {
			value, err = s.strip(value, inner)
			if err != nil {
				return nil, err
			}
		} else if holdsKey(field) {
			if !s.Prefix.Holds(value) {
				continue
			}
			value = value[len(s.Prefix):]
		}
		out = protowire.AppendBytes(protowire.AppendTag(out, number, wireType), value)
	}
	return out, nil
}
