"""Operations beyond the plain collectives."""
