package access

import (
	"math/rand/v2"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// A filler makes random requests of any type from pools of telling values. It
// works from descriptors, so that a field that etcd adds is tried too.
type filler struct {
	rng *rand.Rand
	// keys is for fields of bytes, names for strings, leases for IDs, and
	// numbers for all other integers.
	keys, names     []string
	leases, numbers []int64
}

func (f filler) fill(m proto.Message) proto.Message {
	f.message(m.ProtoReflect(), 0)
	return m
}

func (f filler) message(m protoreflect.Message, depth int) {
	fields := m.Descriptor().Fields()
	chosen := -1
	if oneofs := m.Descriptor().Oneofs(); oneofs.Len() > 0 {
		choices := oneofs.Get(0).Fields()
		chosen = choices.Get(f.rng.IntN(choices.Len())).Index()
	}
	for i := range fields.Len() {
		switch field := fields.Get(i); {
		case field.ContainingOneof() != nil && i != chosen:
		case field.IsList():
			list := m.Mutable(field).List()
			for range f.rng.IntN(max(1, 3-depth/2)) {
				list.Append(f.value(field, list.NewElement(), depth))
			}
		case field.Kind() == protoreflect.BytesKind && field.Name() != "range_end", field.Message() != nil, i == chosen, f.rng.IntN(f.rarity(field)) == 0:
			m.Set(field, f.value(field, m.NewField(field), depth))
		}
	}
}

// rarity is how seldom an optional field is set. Were all set often, nearly
// every request would be invalid, or match nothing.
func (filler) rarity(field protoreflect.FieldDescriptor) int {
	switch field.Name() {
	case "ID", "name", "user", "role":
		return 1
	case "range_end", "prev_kv", "keys", "sort_order", "sort_target", "action", "target", "result":
		return 2
	}
	return 6
}

func (f filler) value(field protoreflect.FieldDescriptor, blank protoreflect.Value, depth int) protoreflect.Value {
	switch field.Kind() {
	case protoreflect.MessageKind:
		f.message(blank.Message(), depth+1)
	case protoreflect.BytesKind:
		return protoreflect.ValueOfBytes([]byte(pick(f.rng, f.keys)))
	case protoreflect.StringKind:
		return protoreflect.ValueOfString(pick(f.rng, f.names))
	case protoreflect.BoolKind:
		return protoreflect.ValueOfBool(true)
	case protoreflect.EnumKind:
		values := field.Enum().Values()
		return protoreflect.ValueOfEnum(values.Get(f.rng.IntN(values.Len())).Number())
	case protoreflect.Int64Kind:
		switch field.Name() {
		case "ID", "lease":
			return protoreflect.ValueOfInt64(pick(f.rng, f.leases))
		case "TTL":
			return protoreflect.ValueOfInt64(600)
		}
		return protoreflect.ValueOfInt64(pick(f.rng, f.numbers))
	default:
	}
	return blank
}
