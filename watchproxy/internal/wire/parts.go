package wire

// Parts yields the encoded fields in parts, each of which is a WatchResponse by itself, and is good until the next.
// So a reader that keeps little of each event needs no room for a whole large response.
func (p *Payload) Parts(yield func([]byte) bool) {
	if p.excerpt == nil {
		yield(p.Data)
		return
	}
	var part []byte
	for e := range p.excerpt.events {
		part = e.append(part[:0])
		if !yield(part) {
			return
		}
	}
}
